"""The command `cache`."""

from argparse import Namespace

from ..common.cache import SECTIONS, Entry, cache_folder, list_entries, remove_entry, size_limit
from ..errors import require


def _size(entries: list[Entry]) -> str:
    return f"{sum(each.size for each in entries) / 10**6:,.1f} MB"


def run_cache(arguments: Namespace) -> None:
    require(arguments.clear or not arguments.all, "--all goes with --clear.")
    entries = list_entries()
    if arguments.clear:
        removed = [each for each in entries if not each.is_in_use and (arguments.all or not each.is_for_recipes)]
        for entry in removed:
            remove_entry(entry)
        print(f"Removed {_size(removed)}.")
        if any(each.is_for_recipes for each in removed):
            print("Recipes of fits that were given a data set as an object, or of the demo, now lack their inputs.")
        entries = list_entries()
    print(f"{cache_folder()} holds {_size(entries)}. Its cap, HF_DGSAM_CACHE_GB, is {size_limit() / 10**9:g} GB.")
    contents = {each.folder: each.content for each in SECTIONS.values()}
    for content in (*contents.values(), None):
        if own := [each for each in entries if contents.get(each.path.parent.name) == content]:
            print(f"{_size(own):>14}  {content or 'Files of earlier releases'}")
    if kept := [each for each in entries if each.is_for_recipes]:
        print(f"Saved recipes may need {_size(kept)} of this, which only `--clear --all` removes.")
    if busy := [each for each in entries if each.is_in_use]:
        print(f"Running programs use {_size(busy)} of this, which stays.")
