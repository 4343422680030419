"""Where runs are kept: one interface, SQL written once where the dialects agree, and group commit."""
