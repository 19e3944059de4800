"""The OpenAPI document is valid, and says what the real gateway does."""

import jsonschema
import pytest
from openapi_spec_validator import OpenAPIV31SpecValidator

from gateway.api.routes.openapi_bodies import BODIES, QUERIES
from tests.support.served import Served

NEEDS_A_CODE_MODEL = "/infill"


@pytest.fixture(scope="module")
def document(gateway):
    return gateway.http.get("/openapi.json").json()


def operations(document):
    return [(method, path, each) for path, item in document["paths"].items() for method, each in item.items()]


def check_error(document, operation, response):
    failure = document["components"]["responses"][operation["responses"]["default"]["$ref"].split("/")[-1]]
    schema = failure["content"]["application/json"]["schema"]
    jsonschema.validate(response.json(), schema | {"components": document["components"]})


def test_it_is_valid_openapi(document):
    OpenAPIV31SpecValidator(document).validate()
    assert {"/v1/messages", "/v1/models/{name}", "/api/chat", "/openapi.json"} <= document["paths"].keys()


def test_every_body_and_query_belongs_to_a_route(document):
    assert {path for _, path, each in operations(document) if "requestBody" in each} == BODIES.keys()
    assert QUERIES.keys() <= document["paths"].keys()


@pytest.mark.parametrize("path", [path for path in BODIES if path != NEEDS_A_CODE_MODEL])
def test_an_example_is_served_and_an_unknown_model_gives_the_documented_error(gateway, document, path):
    operation = document["paths"][path]["post"]
    schema = operation["requestBody"]["content"]["application/json"]["schema"]
    (example,) = schema["examples"]
    jsonschema.validate(example, schema)
    served = gateway.post(path, example)
    assert served.status_code == 200, served.text
    assert served.headers["content-type"] in operation["responses"]["200"]["content"]
    refused = gateway.post(path, example | {"model": "absent"})
    assert refused.status_code in ((503,) if path == "/api/pull" else (403, 404))  # no registry is reached
    check_error(document, operation, refused)


def test_routes_need_a_key_exactly_where_it_says_so(document):
    config = {"api_keys": ["a-secret-key"], "models": {"remote": {"urls": ["http://127.0.0.1:9"]}}}
    with Served(config, wait_ready=False) as keyed:
        for method, path, operation in operations(document):
            response = keyed.http.request(method, path.format(id=0, name="x", digest="x"))
            assert (response.status_code == 401) == bool(operation["security"]), (method, path)
            if response.status_code == 401 and method != "head":
                check_error(document, operation, response)
