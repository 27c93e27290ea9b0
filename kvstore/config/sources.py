"""Settings from a YAML file and from the environment, as text for CacheConfig to validate."""

import difflib
import os
import re
from collections.abc import Collection
from os import PathLike

import yaml

from kvstore.core.errors import ConfigError
from kvstore.core.text import read_text

_PREFIX = "KVSTORE_"
# Read by clients and by `load` itself.
_OTHER_VARIABLES = {"config", "token", "token_file", "ca_file", "cert_file", "key_file"}
# What Kubernetes gives every pod for a Service whose name starts with "kvstore".
_KUBERNETES_LINK = re.compile(
    r"(\w+_)?(service_host|service_port(_\w+)?|port(_\d+_(tcp|udp|sctp)(_proto|_port|_addr)?)?)"
)
_UNSET = ("", "~", "null", "none")


def read_yaml(path: str | PathLike[str]) -> dict[str, object]:
    try:
        # Composed and not loaded: YAML would read 0660 as octal and drop a repeated key.
        root = yaml.compose(read_text(path), yaml.BaseLoader)
    except ValueError as error:
        raise ConfigError(str(error)) from None
    except yaml.YAMLError as error:
        # The error's own text quotes the line, which may hold a password.
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        place = f", line {mark.line + 1}" if mark else ""
        raise ConfigError(f"{path}{place}: not YAML: {problem or 'a control character'}") from None
    if root is None or root.value == "":
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise ConfigError(f"{path} must hold lines of the form `setting: value`")
    settings: dict[str, object] = {}
    for key, node in root.value:
        name = str(key.value).strip().lower().replace("-", "_")
        place = f"{path}, line {key.start_mark.line + 1}"
        if name in settings:
            raise ConfigError(f"{place}: {name} is set twice")
        if name == "tenant_shares" and isinstance(node, yaml.MappingNode):
            # As pairs, so that a repeated id is seen.
            settings[name] = [(tenant.value, share.value) for tenant, share in node.value]
            continue
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        if not all(isinstance(item, yaml.ScalarNode) for item in items):
            if name == "tenant_shares":
                raise ConfigError(f"{place}: {name} must hold lines of the form `ID: 0.3`")
            raise ConfigError(f"{place}: {name} holds a section, but settings are not nested")
        values = [item.value.strip() for item in items]
        if isinstance(node, yaml.SequenceNode):
            settings[name] = values
        else:
            settings[name] = None if values[0].lower() in _UNSET else values[0]
    return settings


def read_environment(known: Collection[str]) -> dict[str, object]:
    settings: dict[str, object] = {}
    for variable, value in os.environ.items():
        name = variable.removeprefix(_PREFIX).lower()
        if not variable.startswith(_PREFIX) or not value.strip() or name in _OTHER_VARIABLES:
            continue
        if name in known:
            settings[name] = value.strip()
        elif not _KUBERNETES_LINK.fullmatch(name):
            # Other programs may share the prefix, so only a near miss counts as a mistake.
            for nearest in difflib.get_close_matches(name, known, n=1, cutoff=0.75):
                raise ConfigError(
                    f"unknown setting {variable}; did you mean {_PREFIX}{nearest.upper()}?"
                )
    return settings
