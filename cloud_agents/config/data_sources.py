"""The entries of `data` and `eval_data`, each of which may be read in a way of its own."""

from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    SerializerFunctionWrapHandler,
    model_serializer,
)

from cloud_agents.config.groups import SettingsGroup
from cloud_agents.config.prompt_template import require_a_column

Text = Annotated[str, Field(min_length=1)]
NoTruthValue = BeforeValidator(lambda value: str(value) if isinstance(value, bool) else value)
Template = Annotated[str, AfterValidator(require_a_column)]
DATA_KEYS = ("data", "eval_data")
READ_BY = ("columns", "prompt_template", "system_prompt")


class Columns(SettingsGroup):
    text: str | None = None
    prompt: str | None = None
    completion: str | None = None
    messages: str | None = None
    context: str | None = None
    chosen: str | None = None
    rejected: str | None = None
    reference: str | None = None


class DataSource(SettingsGroup):
    """A source is a file, a pattern, a folder or a data set. What it leaves out is the run's."""

    path: Text
    columns: Columns = Columns()
    prompt_template: Template | None = None
    system_prompt: Text = ""
    weight: Annotated[float, Field(gt=0, le=1000), NoTruthValue] = 1.0

    @property
    def own(self) -> dict[str, Any]:
        """Return the settings that it has in place of the run's."""
        return {name: getattr(self, name) for name in READ_BY if name in self.model_fields_set}

    @model_serializer(mode="wrap")
    def _only_what_is_given(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        given = self.model_fields_set
        return {name: value for name, value in dump(self).items() if name in given}


Data = str | list[str | DataSource] | None


def sources_in(data: Data) -> list[DataSource]:
    entries = [data] if isinstance(data, str) else data or []
    return [DataSource(path=each) if isinstance(each, str) else each for each in entries]
