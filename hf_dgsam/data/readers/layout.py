"""Telling which level of a folder tree names the domain and which the class, from all of its images."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

from ...common.names import spelling_key
from ...errors import UsageError, first_few, require

logger = logging.getLogger(__name__)

Parts = tuple[str, ...]
"""A file's path below the root."""

ADVICE = (
    "Arrange the images as <domain>/<class>/<file>, say what the levels are with layout, or list the images in a "
    "table with a domain and a label column."
)
SPLIT_NAME = re.compile(
    r"(train(ing)?|cross ?val|val(id(ation)?)?|dev|eval(uation)?|test(ing)?|hold ?out|full)[ _\-]?(set|data)?"
)
IMAGE_FOLDER = re.compile(
    r"(\w+[ _\-])?((jpeg)?images?|imgs?|inputs?|originals?|raw|rgb|frames|leftimg8bit)(tr|ts|[ _\-]?dir)?"
)
TARGET_FOLDER = re.compile(
    r"(\w+[ _\-])?(masks?|labels?|ann(s|ots?|otations?)?|targets?|gt(fine)?|ground[ _\-]?truths?|"
    r"seg(mentation)?(s|class(png)?|maps?)?)(tr|ts|[ _\-]?dir)?"
)


class Levels(NamedTuple):
    """Places in a path, counted from 0."""

    domain: int
    label: int
    split: int | None = None

    def __str__(self) -> str:
        roles = {self.split: "split", self.domain: "domain", self.label: "class"}
        return "/".join(roles.get(level, "*") for level in range(self.depth))

    @property
    def depth(self) -> int:
        return 1 + max(self.domain, self.label, self.split or 0)


def is_split_name(name: str) -> bool:
    return SPLIT_NAME.fullmatch(name.lower()) is not None


def shared_folders(files: list[Parts]) -> int:
    """How many lie around them all, as when a folder is zipped."""
    levels = zip(*{parts[:-1] for parts in files}, strict=False)
    return len(list(takewhile(lambda names: len(set(names)) == 1, levels)))


def is_test_name(name: object) -> bool:
    return is_split_name(key := spelling_key(str(name))) and key.startswith(("test", "hold"))


def split_key(name: str) -> str:
    """Equal for `train`, `Training` and `train_set`."""
    key = spelling_key(name)
    return next((stem for stem in ("train", "test", "val") if key.startswith(stem) and is_split_name(key)), key)


def warn_of_emptied_domains(split: str, domains: Sequence[str]) -> None:
    if domains:
        logger.warning("The split %r has no rows of %s.", split, first_few(domains))


def check_classes(by_domain: Mapping[str, list[Parts]], levels: Mapping[str, Levels], root: object) -> None:
    """Hold a guessed layout against what it makes of every image."""
    homes: dict[str, set[str]] = defaultdict(set)
    inside: dict[str, set[str]] = defaultdict(set)
    for domain, images in by_domain.items():
        level = levels[domain].label
        for folders in {parts[level:-1][:2] for parts in images if len(parts) > level + 1}:
            homes[spelling_key(folders[0])].add(domain)
            inside[spelling_key(folders[0])].update(map(spelling_key, folders[1:]))
    for name, subfolders in inside.items():
        require(
            len(homes[name]) > 1 or len(by_domain) == 1 or not subfolders or not subfolders <= homes.keys() - {name},
            f"In the domain {min(homes[name])!r}, {name!r} stands where a class belongs, but holds classes itself. "
            "Move or remove that folder, or set layout.",
        )
    inputs, targets = ([name for name in homes if kind.fullmatch(name)] for kind in (IMAGE_FOLDER, TARGET_FOLDER))
    require(
        not (inputs and targets),
        f"{root} holds the folders {first_few([*inputs, *targets])}, which look like images and their masks, not "
        "like classes. Set task to segmentation or, if they are classes, set layout.",
    )
    require(
        len(homes) < 2 or not all(map(is_split_name, homes)),
        f"The classes of {root} would be {sorted(homes)}, which look like splits, so its images have no labels. Give "
        "the table that has them, set task if they are boxes or masks or, if these are classes, set layout.",
    )
    if len(by_domain) > 1 and all(len(domains) == 1 for domains in homes.values()):
        logger.warning("No two domains of %s have a class in common. If its folders are misread, set layout.", root)


def parse_layout(layout: str) -> Levels:
    words = layout.strip("/").replace("<", "").replace(">", "").removesuffix("/file").split("/")
    require(
        words.count("domain") == words.count("class") == 1 >= words.count("split")
        and set(words) <= {"domain", "class", "split", "*"},
        "layout must name the folders from the top down, with domain, class, split and *, "
        f"as in domain/*/class; not {layout!r}.",
    )
    return Levels(words.index("domain"), words.index("class"), words.index("split") if "split" in words else None)


class Tree:
    """Some images' paths. A few strays must not decide a layout, so a level counts only if most images reach it."""

    def __init__(self, images: list[Parts]) -> None:
        self.depth = sorted(map(len, images))[(len(images) - 1) // 2] - 1
        self._folders = {parts[: self.depth] for parts in images if len(parts) > self.depth}

    def names(self, level: int) -> set[str]:
        return {spelling_key(parts[level]) for parts in self._folders} if level < self.depth else set()

    def holds_splits(self, level: int) -> bool:
        return level < self.depth and all(map(is_split_name, self.names(level)))

    def repeats_below(self, level: int) -> bool:
        """Whether the folders of this level mostly hold subfolders of the same names as each other."""
        pairs = {(parts[level], spelling_key(parts[level + 1])) for parts in self._folders}
        parents = Counter(name for _, name in pairs)
        return 2 * sum(count for count in parents.values() if count > 1) >= parents.total()


def find_domain_level(images: list[Parts], root: object) -> int:
    """Below any single folders that wrap the data, as unpacking an archive leaves."""
    tree, level = Tree(images), 0
    while len(tree.names(level)) == 1 and tree.depth > level + 2:
        if tree.depth == level + 3 and (tree.holds_splits(level + 1) or tree.names(level + 1) == {"images"}):
            break  # a single domain
        level += 1
    require(
        not (tree.holds_splits(level) and tree.depth > level + 2),
        f"{root} holds splits ({', '.join(sorted(tree.names(level)))}) where domains belong. Give one of those "
        f"folders, or set layout to {Levels(level + 1, level + 2, level)}.",
    )
    return level


def find_class_levels(by_domain: Mapping[str, list[Parts]], domain_level: int) -> dict[str, Levels]:
    trees = {domain: Tree(images) for domain, images in by_domain.items()}
    first = domain_level + 1
    forks = {
        domain: next((level for level in range(first, tree.depth) if len(tree.names(level)) > 1), tree.depth - 1)
        for domain, tree in trees.items()
    }
    # A single folder is a wrapper, unless it is one of those among which other domains choose.
    choices = Counter(name for d, tree in trees.items() if len(names := tree.names(forks[d])) > 1 for name in names)
    starts = {}
    for domain, tree in trees.items():
        offered = choices.keys() - {spelling_key(domain)}
        chosen = (level for level in range(first, forks[domain]) if tree.names(level) & offered)
        starts[domain] = next(chosen, forks[domain])
    plain = {name for d, tree in trees.items() if starts[d] == tree.depth - 1 for name in tree.names(starts[d])}
    domains_with = Counter(
        name for tree in trees.values() for name in set().union(*map(tree.names, range(first, tree.depth)))
    )

    def is_shared(names: set[str]) -> bool:
        return 2 * sum(domains_with[name] > 1 for name in names) > len(names)

    def class_level(domain: str) -> int:
        tree, level = trees[domain], starts[domain]
        known = [len(tree.names(each) & plain) for each in range(level, tree.depth)]
        if any(known):
            return level + known.index(max(known))
        while level + 1 < tree.depth:
            upper, lower = tree.names(level), tree.names(level + 1)
            if tree.holds_splits(level) or tree.names(level) == {"images"}:
                level += 1
            elif tree.holds_splits(level + 1) or len(lower) == 1 or not tree.repeats_below(level):
                break
            elif is_shared(upper) != is_shared(lower):  # classes recur across domains; patients and batches do not
                if is_shared(upper):
                    break
                level += 1
            else:
                raise UsageError(
                    f"In the domain {domain!r}, the classes may be {first_few(sorted(tree.names(level)), 4)}, or the "
                    f"folders inside those: {first_few(sorted(tree.names(level + 1)), 4)}. Set layout to "
                    f"{Levels(domain_level, level)} or to {Levels(domain_level, level + 1)}."
                )
        return level

    found = {}
    for domain, tree in trees.items():
        level = class_level(domain)
        split = next((each for each in range(first, tree.depth) if each != level and tree.holds_splits(each)), None)
        found[domain] = Levels(domain_level, level, split if split is None or split < level else None)
    return found
