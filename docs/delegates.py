"""Documents each `name = delegate(function)` of a class as a method, with the function's signature and docstring."""

import copy

import griffe


class Delegates(griffe.Extension):
    def on_class(self, *, cls, **_):
        for name, member in [*cls.members.items()]:
            if not member.is_alias and str(getattr(member, "value", "")).startswith("delegate("):
                # From the module's scope, because the class may have a member with the name of the function's module.
                module, _, attribute = str(member.value.arguments[0]).partition(".")
                function = cls.modules_collection[cls.module.resolve(module)][attribute]
                method = copy.copy(function)
                method.parent, method.lineno, method.aliases = cls, member.lineno, {}
                method.parameters = griffe.Parameters(*[*function.parameters][1:])
                cls.members[name] = method
