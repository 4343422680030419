"""The connections and sessions of the user's application. No library is imported here that it has not imported."""
