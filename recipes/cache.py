"""`meshtune cache`: what the cache holds, and clearing it."""

import shutil

from meshtune.components.data.tokenizing.cache import cache_root
from meshtune.components.data.tokenizing.eviction import entries, limit_gib, remove_if_unused, size_gib


def show_cache(clears: bool) -> None:
    root = cache_root()
    if clears and (in_use := sum(not remove_if_unused(folder) for folder in entries(root))):
        print(f"Kept {in_use} datasets that are in use or cannot be removed, and the images that they may need.")
    elif clears:
        shutil.rmtree(root / "images", ignore_errors=True)
    tokens = f"{size_gib(root / 'data'):.2f} of at most {limit_gib():g} GiB"
    print(f"{root}: {len(entries(root))} datasets in {tokens}, and {size_gib(root / 'images'):.2f} GiB of images.")
