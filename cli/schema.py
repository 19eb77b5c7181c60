"""`npuflow schema`."""

import json

from npuflow.sources.suite_file.model import json_schema


def schema() -> None:
    """Print the JSON Schema of npuflow.yaml, so that an editor can complete and check it.

    Save it with `npuflow schema > npuflow.schema.json`, and start the suite file with
    `# yaml-language-server: $schema=npuflow.schema.json`.
    """
    print(json.dumps(json_schema(), indent=2))
