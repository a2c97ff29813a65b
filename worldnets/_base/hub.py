"""Paths on the Hugging Face hub, which its own client fetches and caches."""

import re
from pathlib import Path

from worldnets._base.files import PathLike, user_path

_ADDRESS = re.compile(r"hf://(?:(dataset|model)s/)?([\w.-]+/[\w.-]+)(?:@([\w.-]+))?(?:/(.*))?")


def is_on_hub(path: object) -> bool:
    return isinstance(path, str) and path.startswith("hf://")


def local_path(path: PathLike, kind: str) -> Path:
    """`path`, or a copy of "hf://owner/name[@revision][/file]", from a repository of `kind`."""
    if not is_on_hub(path):
        return user_path(path)
    if not (found := _ADDRESS.fullmatch(str(path))) or ".." in str(path).split("/"):
        raise ValueError(f"Expected hf://owner/name, and then any @revision or /file; got {path}.")
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise ImportError(
            f"Fetching {path} needs an extra: pip install 'worldnets[hub]'."
        ) from None
    stated, name, revision, inner = found.groups()
    patterns = [inner, f"{inner.rstrip('/')}/*"] if inner else None
    folder = snapshot_download(
        name, repo_type=stated or kind, revision=revision, allow_patterns=patterns
    )
    return Path(folder, inner or "")
