"""A YAML parser for study files, with limits on their size."""

from pathlib import Path

from ruamel.yaml import YAML, MappingNode, Node, ScalarNode, SequenceNode

from sb3_rvs.common.checks import check_structure

MAX_FILE_BYTES = 128 * 1024
MAX_VALUES = 100_000
_BOOLEAN_WORDS = ("yes", "no", "on", "off")
# The values of these keys are names, such as that of a column called "on".
_NAME_KEYS = ("env", "source", "collect", "collect_env", "columns", "observation_keys", "mask", "split_on")


def parse_study_file(path: Path) -> object:
    """Parse YAML 1.2, where ``1e-3`` is a number, with YAML 1.1's ``yes``, ``no``, ``on`` and ``off`` as booleans."""
    with path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise ValueError(f"The file is larger than {MAX_FILE_BYTES // 1024} KiB. Split it into several studies.")
    yaml = YAML(typ="safe", pure=True)
    if (root := yaml.compose(content)) is None:
        return None
    check_structure(root, "The study", MAX_VALUES, _get_child_nodes)  # before the constructor expands merge keys
    _tag_booleans(root)
    return yaml.constructor.construct_document(root)


def _get_child_nodes(node: Node) -> list[Node]:
    if isinstance(node, MappingNode):
        return [child for pair in node.value for child in pair]
    return node.value if isinstance(node, SequenceNode) else []


def _tag_booleans(node: Node) -> None:
    if isinstance(node, ScalarNode) and node.style is None and node.value.lower() in _BOOLEAN_WORDS:
        node.tag = "tag:yaml.org,2002:bool"
    children = _get_child_nodes(node)
    if isinstance(node, MappingNode):
        children = [value for key, value in node.value if key.value not in _NAME_KEYS]
    for child in children:
        _tag_booleans(child)
