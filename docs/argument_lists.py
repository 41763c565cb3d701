"""For the site: the lines `name: meaning` of a docstring become a list."""

import re

import griffe

_ARGUMENT = re.compile(r"^([a-z_]+(?:, [a-z_]+)*): ", re.MULTILINE)


class ArgumentLists(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring is not None:
            obj.docstring.value = _ARGUMENT.sub(r"\n- `\1`: ", obj.docstring.value)
