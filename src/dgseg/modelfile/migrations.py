"""Migrations of the configuration in older model files and exports."""

import re
from contextlib import suppress
from typing import Any

from dgseg.errors import DgsegError
from dgseg.methods.settings import find_method


def migrate_config(stored: dict[str, Any]) -> None:
    """Migrate `stored` in place. Older files list training-only methods, which have no tensors."""
    methods = stored["architecture"].get("methods", {})
    for name in list(methods):
        with suppress(DgsegError):  # validation reports a method that is not installed
            if not find_method(name).stored:
                del methods[name]
    _migrate_target(stored["provenance"])


def _migrate_target(provenance: dict[str, Any]) -> None:
    """Older files have no `target`, and list unlabelled images in `reference_pictures`, after references."""
    if "target" not in provenance:
        details = provenance.get("details", {})
        recipe = details.get("members", [details])[0].get("recipe", {})
        entries = re.findall(r"(\d+) from (.*?)(?=, \d+ from |$)", provenance.get("reference_pictures") or "")
        unlabelled = entries[bool(recipe.get("augment", {}).get("references")) :]
        provenance["target"] = [
            {"name": name, "pictures": int(count), "labelled": False} for count, name in unlabelled
        ]
