"""The base class of method settings, and the lookup of methods by name."""

from collections.abc import Mapping
from importlib.metadata import EntryPoint, entry_points
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pydantic import BeforeValidator, SerializeAsAny

from dgseg.augment.settings import AugmentStep
from dgseg.errors import DgsegError, suggest_choice
from dgseg.settings import Settings, validate_settings

if TYPE_CHECKING:
    from dgseg.methods.protocol import Method
    from dgseg.models.segmenter import Segmenter

ENTRY_POINT_GROUP = "dgseg.methods"

_BUILTIN_ENTRY_POINTS = [
    EntryPoint(name, target, ENTRY_POINT_GROUP)
    for name, target in {
        "semantic_clustering": "dgseg.methods.spcnet.settings:SemanticClusteringSettings",
        "style_projection": "dgseg.methods.spcnet.settings:StyleProjectionSettings",
        "teaching": "dgseg.methods.teaching.settings:TeachingSettings",
        **{
            name.lower(): f"dgseg.methods.comparators.settings:{name}Settings"
            for name in ("Ibn", "RobustNet", "SanSaw", "WildNet", "Mldg", "PinTheMem", "Drpc", "Fsdr")
        },
    }.items()
]


class MethodSettings(Settings):
    """The table `[methods.NAME]` of a recipe. An entry point of that name points at a subclass."""

    implementation: ClassVar[str]
    """The "module:Class" that `attach` builds by default: a string, so that settings import no torch."""
    stored: ClassVar[bool] = True
    """Whether the method changes the network and is saved with it. Otherwise it exists only in training."""
    training_only: ClassVar[set[str]] = set()
    """The settings that no prediction depends on. Models may differ in them and still be averaged."""
    sub_batches: ClassVar[int] = 1
    """The number of sub-batches into which the method splits each batch."""
    weighs_classes: ClassVar[bool] = False
    """Whether the method replaces the cross-entropy by a class-weighted one."""
    trains_on: ClassVar[tuple[AugmentStep, ...]] = ()
    """The augmentation steps of the method's views. A robustness sweep reports them as seen in training."""
    probe_title: ClassVar[str] = ""
    """The title of the report's plots of `Method.probe`."""

    @property
    def references(self) -> int:
        """The number of unlabelled crops that the method needs per labelled crop, in `Batch.references`."""
        return 0

    def attach(self, network: "Segmenter", domains: int) -> "Method":
        """Build the method, and hook it into a network that will be trained on `domains` domains."""
        return resolve_name(self.implementation)(self, network, domains)


def find_method(name: str) -> type[MethodSettings]:
    installed = {entry_point.name: entry_point for entry_point in _BUILTIN_ENTRY_POINTS}
    if name not in installed:  # finding the plugins reads the metadata of every installed package
        installed |= {entry_point.name: entry_point for entry_point in entry_points(group=ENTRY_POINT_GROUP)}
    if name not in installed:
        raise DgsegError(f"The method '{name}' is not installed. {suggest_choice(name, sorted(installed))}")
    return installed[name].load()


def _parse_methods(tables: Any) -> Any:
    """Validate each method's table. `true` selects the method's defaults, and `false` disables it."""
    if not isinstance(tables, Mapping):
        return tables
    settings_types = {name: find_method(name) for name in sorted(tables)}
    return {
        name: validate_settings(
            settings_type, {} if tables[name] is True else tables[name], prefix=f"methods.{name}."
        )
        for name, settings_type in settings_types.items()
        if tables[name] is not False
    }


MethodSettingsByName = Annotated[dict[str, SerializeAsAny[MethodSettings]], BeforeValidator(_parse_methods)]
"""Methods by name. They attach in alphabetical order, so the order in a file changes nothing."""
