"""An export's way to the Hugging Face Hub."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import HfApi, get_token
from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id

from meshtune.components.errors import RunError, UserError

# Left beside another export's, these would be loaded in its place. The repository's history keeps them.
_OF_AN_EARLIER_EXPORT = (
    *("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json", "config.json"),
    *("adapter_config.json", "adapter_model.safetensors", "chat_template.jinja"),
)


class HubRepository:
    def __init__(self, name: str, public: bool) -> None:
        """Refuses what it can before the long work, and changes nothing."""
        self._api, self._public = HfApi(), public
        try:
            validate_repo_id(name)
        except HFValidationError:
            raise UserError(f"--push-to-hub: {name!r} is no repository's name. Write it as user/model.") from None
        if get_token() is None:
            raise UserError("--push-to-hub needs a token that may write. Run `hf auth login`, or set HF_TOKEN.")
        with _explaining(name):
            self.name = name if "/" in name else f"{self._api.whoami()['name']}/{name}"
            self._check_visibility()

    def upload(self, folder: Path, step: int) -> str:
        """Returns the repository's address."""
        with _explaining(self.name):
            url = self._api.create_repo(self.name, private=not self._public, exist_ok=True)
            self._check_visibility()  # Creating leaves one that exists as it is.
            self._api.upload_folder(
                repo_id=self.name,
                folder_path=folder,
                commit_message=f"Upload step {step} with meshtune",
                delete_patterns=list(_OF_AN_EARLIER_EXPORT) if any(folder.glob("*.safetensors")) else None,
            )
        return str(url)

    def _check_visibility(self) -> None:
        with suppress(RepositoryNotFoundError):
            is_private = self._api.model_info(self.name).private
            if not is_private and not self._public:
                raise UserError(f"--push-to-hub: {self.name} is public. Name another, or add --public.")
            if is_private and self._public:
                raise UserError(f"--public: {self.name} exists and is private. Make it public in its settings first.")


@contextmanager
def _explaining(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # The hub client raises its HTTP library's too.
        cause = " ".join(str(getattr(error, "server_message", None) or error).split()).rstrip(".")
        if getattr(getattr(error, "response", None), "status_code", None) in (401, 403):
            raise UserError(f"--push-to-hub: {cause}. Use a token that may write to {name}.") from None
        raise RunError(f"Could not push to {name}: {cause}.") from None
