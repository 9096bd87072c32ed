"""The JSON Schema of `cluster.json`. `python -m planner.spec.schema` rewrites the copy that ships with the package."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from planner.spec.cluster import Cluster
from planner.spec.files import write_text

SCHEMA_PATH = Path(__file__).with_name("cluster.schema.json")


def cluster_schema() -> dict[str, Any]:
    """Derive the JSON Schema from `Cluster`, with the key `$schema` allowed."""
    schema = Cluster.model_json_schema()
    schema["properties"]["$schema"] = {"type": "string"}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


if __name__ == "__main__":
    write_text(SCHEMA_PATH, json.dumps(cluster_schema(), indent=1) + "\n")
