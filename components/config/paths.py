"""What makes a path unusable wherever it is used, found before any work is done."""

import os
from pathlib import PurePath

PATH_KEYS = (
    *("output_dir", "restore_from", "path", "pretrained_model_name_or_path", "config", "tokenizer"),
    *("dir", "log_dir", "job_dir", "hf_home"),
)
_LONGEST_NAME, _LONGEST_PATH = 255, 4000


def path_problem(path: str) -> str | None:
    if "\0" in path:
        return "a path cannot hold the character NUL"
    if os.path.expanduser(path).startswith("~") and (first := PurePath(path).parts[0]) != "~":  # noqa: PTH111
        return f"'{first}' means the home of a user '{first[1:]}', and there is none. For your own home, write ~/"
    sizes = [len(os.fsencode(name)) for name in PurePath(path).parts]
    if max(sizes, default=0) > _LONGEST_NAME or len(os.fsencode(path)) > _LONGEST_PATH:
        return f"the path is too long. A name in it can have {_LONGEST_NAME} bytes, and all of it {_LONGEST_PATH}"
    return None
