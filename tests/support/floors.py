"""Checks that the library's requirements are installed at their lowest allowed versions.

The command's arguments name the extras to check too.
"""

import sys
from importlib.metadata import requires, version

from packaging.requirements import Requirement
from packaging.version import Version


def above_their_floors(extras):
    for requirement in map(Requirement, requires("flask-idem")):
        marker = requirement.marker
        if marker is None or any(marker.evaluate({"extra": extra}) for extra in extras):
            (floor,) = (bound.version for bound in requirement.specifier if bound.operator == ">=")
            if Version(installed := version(requirement.name)) != Version(floor):
                yield f"{requirement.name} is at {installed}, so its floor, {floor}, is untested."


if __name__ == "__main__":
    sys.exit("\n".join(above_their_floors(sys.argv[1:])) or None)
