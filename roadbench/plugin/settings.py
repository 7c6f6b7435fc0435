"""The base class of method and dataset settings."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from roadbench.errors import SettingsError, format_unknown_name


class Settings(BaseModel):
    """Validated, immutable settings. Declare one field per setting; the field's docstring is its help text."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

    @classmethod
    def resolve(cls, values: Mapping[str, Any], owner: str) -> Self:
        """Validate settings, raising one `SettingsError` that lists every invalid value.

        Parameters
        ----------
        values
            The values that override the defaults.
        owner
            The method, dataset or file that the settings belong to, for the error message.

        Returns
        -------
        Settings
            The validated settings.
        """
        try:
            return cls.model_validate(dict(values))
        except ValidationError as error:
            messages = []
            for detail in error.errors():
                name = str(detail["loc"][0]) if detail["loc"] else ""
                if detail["type"] == "extra_forbidden":
                    messages.append(format_unknown_name(f"setting of {owner}", name, cls.model_fields))
                elif name:
                    messages.append(f"Setting {name!r} of {owner} cannot be {detail['input']!r}. {detail['msg']}.")
                else:
                    messages.append(f"The settings of {owner} conflict: {detail['msg'].removeprefix('Value error, ')}.")
            raise SettingsError(" ".join(dict.fromkeys(messages))) from None
