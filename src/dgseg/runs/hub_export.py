"""Exporting a model file with a model card, for the Hugging Face Hub."""

from pathlib import Path

from dgseg.errors import DgsegError
from dgseg.files import check_overwrite, replace_files, write_text
from dgseg.messages import format_command, format_option
from dgseg.modelfile.build import ConfiguredModel
from dgseg.modelfile.storage import save_model
from dgseg.report.model_card import is_model_card, render_model_card
from dgseg.runs.directory import RunDirectory


def export_for_hub(model: ConfiguredModel, source: Path | None, directory: Path, overwrite: bool) -> None:
    """The model card lists the scores of `source`, if that is a run directory or its model file."""
    results = []
    run = source and RunDirectory(source.parent if source.name == "model.safetensors" else source)
    if run and run.exists():
        scores = run.merge_scores([], run.load_findings())["results"]
        results = [result for result in scores if result["model"] == run.get_final_model_name()]
    card_path, model_path = directory / "README.md", directory / "model.safetensors"
    if (directory / "config.json").exists():
        raise DgsegError(
            f"{directory} has a config.json, and would be read as a SegFormer. Choose another ",
            format_option("out"),
            ".",
        )
    check_overwrite(
        [card_path, model_path], lambda _: is_model_card(card_path), format_command("export"), overwrite
    )
    with replace_files(directory) as staging_directory:
        write_text(staging_directory / card_path.name, render_model_card(model, results))
        save_model(model, staging_directory / model_path.name)
