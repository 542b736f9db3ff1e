"""Reporting a wrong path at once. Loading would say the same, but only after the seconds that torch takes to import."""

from meshtune.components.config.schema import Config
from meshtune.components.data.reading.sources import check_exists
from meshtune.components.errors import UserError, is_missing_path


def check_paths(config: Config, needs_model: bool) -> None:
    for key in ("pretrained_model_name_or_path", "config") if needs_model else ():
        if isinstance(name := getattr(config.model, key), str) and is_missing_path(name):
            raise UserError(f"model.{key}: cannot load '{name}': no such folder.")
    for section, datasets in ("dataset", config.datasets), ("validation_dataset", config.validation_datasets):
        for dataset in datasets:
            if not dataset.target:
                check_exists(dataset, section)
