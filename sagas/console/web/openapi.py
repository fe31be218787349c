import re
from functools import cache
from importlib.metadata import version
from typing import Any

from pydantic import TypeAdapter

from sagas.console.web.api import ENDPOINTS, Problem, start_run


@cache
def document(base: str) -> dict[str, Any]:
    kinds = {
        Problem,
        *(
            each.hints[part]
            for each in ENDPOINTS
            for part in each.hints.keys() & {"body", "return"}
        ),
    }
    schemas, shared = TypeAdapter.json_schemas(
        [(kind, "validation", TypeAdapter(kind)) for kind in sorted(kinds, key=str)],
        ref_template="#/components/schemas/{model}",
    )

    def content(kind: Any, about: str) -> dict[str, Any]:
        return {
            "description": about,
            "content": {"application/json": {"schema": schemas[kind, "validation"]}},
        }

    paths: dict[str, dict[str, Any]] = {}
    for each in ENDPOINTS:
        places = {
            **dict.fromkeys(re.findall(r"<(\w+)>", each.path), "path"),
            **dict.fromkeys(each.query, "query"),
        }
        successes = ("200", "201") if each.function is start_run else ("200",)
        operation = {
            "operationId": each.function.__name__,
            "summary": each.function.__doc__,
            "parameters": [
                {
                    "name": name,
                    "in": place,
                    "required": place == "path",
                    "schema": {"type": "string"},
                }
                for name, place in places.items()
            ],
            "responses": {
                **dict.fromkeys(successes, content(each.hints["return"], "Done.")),
                "default": content(
                    Problem, "409 for a conflict or a refusal, 422 for invalid input."
                ),
            },
        }
        if "body" in each.hints:
            operation["requestBody"] = content(each.hints["body"], "")
        paths.setdefault(each.path.replace("<", "{").replace(">", "}"), {})[each.method.lower()] = (
            operation
        )
    return {
        "openapi": "3.1.0",
        "info": {"title": "celery-sagas", "version": version("celery-sagas")},
        "servers": [{"url": base or "/"}],
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "schemas": shared["$defs"],
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }
