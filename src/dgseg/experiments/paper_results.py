"""Filling the published tables with reproduced scores and costs, and noting deviations from the papers."""

from collections.abc import Iterator, Mapping
from itertools import chain
from statistics import fmean, pstdev

import numpy as np

from dgseg.data.classes import assign_class_colours
from dgseg.data.formats.street_labels import CLASSES_19
from dgseg.evaluation.cost import count_flops, measure_latency
from dgseg.evaluation.records import EvalResult
from dgseg.experiments.paper_data import list_table_splits
from dgseg.experiments.paper_plan import PaperPlan
from dgseg.experiments.plans import EvalCell, list_required_models
from dgseg.experiments.published.registry import PAPER_TABLES
from dgseg.experiments.published.schema import COST_IMAGE_SIZE, CostColumn, MeanColumn, PaperRow
from dgseg.experiments.reproduction import ReproducedRow, ReproducedTable, TableValue
from dgseg.hardware import Hardware
from dgseg.inference.predictor import Predictor
from dgseg.modelfile.build import ConfiguredModel, build_empty_network
from dgseg.modelfile.config import Architecture, ModelConfig, Provenance
from dgseg.modelfile.storage import read_config
from dgseg.models.ops import count_parameters
from dgseg.models.settings import EncoderLayout


def build_published_table(plan: PaperPlan, name: str) -> ReproducedTable:
    """Build the table with only its published values."""
    table = PAPER_TABLES[name]
    rows = [
        ReproducedRow(
            title=row.title,
            ours={},
            published=table.parse_published_values(row),
            remarks=[row.remark] if row.remark else [],
            curve=row.curve,
            members=len(row.presets) or 1,
        )
        for row in plan.rows[name]
    ]
    return ReproducedTable(
        name=name,
        title=table.title,
        columns=[column.title for column in table.columns],
        digits=table.digits,
        rows=rows,
        notes=[
            *(["Scores are mIoU in percent."] if table.eval_splits else []),
            *table.notes,
            *_describe_differences(plan, name),
        ],
    )


def build_reproduced_table(
    plan: PaperPlan, name: str, scores: Mapping[EvalCell, EvalResult], hardware: Hardware
) -> ReproducedTable:
    table = build_published_table(plan, name)
    costs: dict[str, dict[str, float]] = {}
    trained_on: dict[str, None] = {}
    for row, result_row in zip(plan.rows[name], table["rows"], strict=True):
        if not row.recipe:
            continue
        cells = {
            split: plan.cells[row, split] for split in list_table_splits(name) if (row, split) in plan.cells
        }
        for column in PAPER_TABLES[name].columns:
            if isinstance(column, CostColumn):
                if row.recipe not in costs:
                    costs[row.recipe] = _measure_costs(plan, row, hardware)
                result_row["ours"][column.title] = TableValue(
                    value=costs[row.recipe][column.metric], deviation=None
                )
                continue
            splits = column.splits if isinstance(column, MeanColumn) else (column,)
            if cells.keys() >= set(splits):
                values = [scores[cell]["miou"] for split in splits for cell in cells[split]]
                deviation = pstdev(values) if len(values) > len(splits) else None
                result_row["ours"][column.title] = TableValue(value=fmean(values), deviation=deviation)
        for model in list_required_models(chain(*cells.values())):
            provenance = read_config(model.path).provenance
            trained_on |= dict.fromkeys(
                filter(None, (training.trained_on for training in provenance.trainings))
            )
            remark = f"Training also used: {provenance.outside_pictures}."
            if provenance.outside_pictures and remark not in result_row["remarks"]:
                result_row["remarks"].append(remark)
    if trained_on:
        table["notes"].append(f"Our models were trained on {', '.join(trained_on)}; the paper's in fp32.")
    if costs:
        table["notes"].append(
            f"Our costs are from a {COST_IMAGE_SIZE[1]}×{COST_IMAGE_SIZE[0]} array to its mask on "
            f"{hardware}, with untrained networks of 19 classes."
        )
    return table


def _describe_differences(plan: PaperPlan, name: str) -> Iterator[str]:
    rows, overrides = [row for row in plan.rows[name] if row.recipe], plan.overrides
    if overrides.substitute_recipes:
        for recipe in dict.fromkeys(row.recipe for row in rows):
            encoder = plan.recipes[recipe].encoder.name
            yield f"The recipe {plan.recipe_names[recipe]}, on {encoder}, replaces {recipe}."
        if omitted_count := len(PAPER_TABLES[name].rows) - len(rows):
            yield f"The {omitted_count} rows of other recipes are omitted."
    if overrides.settings:
        yield f"Our runs override these settings: {plan.format_overrides()}."
    for row in rows:
        if (protocol := plan.build_evaluator(row).protocol) != row.protocol:  # it is the same for all rows
            rule = "each model's own resize rule" if protocol == "model" else f"the protocol {protocol}"
            yield f"Our scores use {rule}, not the paper's protocol."
            break
    if overrides.size:
        yield f"Our scores use the size {overrides.size}, not the paper's."
    if not (splits := list_table_splits(name)):
        return
    for split in splits:
        if split in plan.data.datasets and (difference := plan.data.describe_difference(split)):
            yield difference
    missing_keys = [split.name for split in splits if split not in plan.data.datasets]
    missing_keys += (key for row in rows for key in plan.list_missing_data(row))
    if missing_keys:
        yield f"Our results lack the data {', '.join(dict.fromkeys(missing_keys))}."


def _measure_costs(plan: PaperPlan, row: PaperRow, hardware: Hardware) -> dict[str, float]:
    """Return the costs by `CostColumn.metric`. They do not depend on weights, so the network is untrained."""
    recipe = plan.recipes[row.recipe]
    defaults = recipe.resolve_auto_defaults()
    config = ModelConfig(
        architecture=Architecture(
            encoder=EncoderLayout(**recipe.encoder.model_dump(exclude={"weights"})),
            head=recipe.head,
            methods={name: method for name, method in recipe.methods.items() if method.stored},
            domains=recipe.count_domains(len(row.sources)),
        ),
        classes=CLASSES_19,
        colours=assign_class_colours(CLASSES_19),
        resize=defaults.inference.resolve_rule(defaults.augment, [COST_IMAGE_SIZE]),
        provenance=Provenance(made_by="train"),
    )
    predictor = Predictor.from_model(ConfiguredModel(build_empty_network(config), config), hardware)
    predictor = predictor.with_options(plan.build_evaluator(row).get_overrides())
    image = np.random.default_rng(0).integers(256, size=(*COST_IMAGE_SIZE, 3), dtype=np.uint8)
    seconds = measure_latency(predictor, image)
    return {
        "parameters": count_parameters(predictor.copy_eval_network()) / 1e6,
        "multiply-adds": count_flops(predictor, image) / 2e9,
        "milliseconds": 1000 * seconds,
        "frame rate": 1 / seconds,
    }
