"""What owners do to their repositories during the soak."""

import itertools
import random

from testkit.github_server import GitHub

SERVED = ("Acme", "someone")
LASTING = 2  # so many repositories are never deleted or lost, so that most issues have an ending to check


class Owners:
    def __init__(self, github: GitHub, chance: random.Random) -> None:
        self.github = github
        self.chance = chance
        self.in_use = ["Acme/models", "Acme/pipelines", "Acme/internal", "someone/kernels"]
        self.ever_used = set(self.in_use)
        self._numbers = itertools.count(1)
        for name in self.in_use:
            github.id_of(name)
        github.private.add("Acme/internal")

    def act(self) -> str:
        """Gives the kind of deed."""
        github, place = self.github, self.chance.randrange(len(self.in_use))
        name = self.in_use[place]
        owner = name.partition("/")[0]
        kinds = ["renamed", "transferred", "hidden or shown", "recreated", "given away", "uninstalled"]
        kind = self.chance.choices(kinds, [6, 3, 6, *[place >= LASTING] * 3])[0]
        if kind in ("renamed", "transferred"):
            new_owner = owner if kind == "renamed" else next(each for each in SERVED if each != owner)
            self.in_use[place] = self._free_name(new_owner)
            github.rename(name, self.in_use[place])
        elif kind == "hidden or shown":
            github.set_private(name, name not in github.private)
        elif kind == "recreated":
            github.delete_repository(name)
            self._create(place, name)
        elif kind == "given away":
            github.rename(name, given := f"stranger/r{next(self._numbers)}")
            github.without_app.add(given)
            github.private.add(given)
            self._create(place, name)
        else:
            github.set_installed(name, False)
            github.private.add(name)
            self._create(place, self._free_name(owner))
        self.ever_used.update(self.in_use)
        return kind

    def _create(self, place: int, name: str) -> None:
        self.in_use[place] = name
        self.github.id_of(name)
        if self.chance.random() < 0.3:
            self.github.private.add(name)

    def _free_name(self, owner: str) -> str:
        """Often one that another repository had before."""
        left = sorted(
            name for name in self.ever_used - set(self.github.repository_ids) if name.startswith(owner)
        )
        return (
            self.chance.choice(left)
            if left and self.chance.random() < 0.5
            else f"{owner}/r{next(self._numbers)}"
        )
