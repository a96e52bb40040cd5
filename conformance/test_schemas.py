"""Constrained decoding against the libraries that write JSON Schemas, and against those that check them."""

import datetime
import decimal
import enum
import ipaddress
import json
import os
import pathlib
import re
import shutil
import uuid
from collections import deque
from dataclasses import dataclass
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeVar

import jsonschema
import pydantic
import pytest
import regress
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter
from typing_extensions import TypedDict

from programs import ROOT, run

DRAWS = 20


@pytest.fixture(scope="module")
def draw(tmp_path_factory):
    """Gives what conformance/draw says of some cases."""
    program = tmp_path_factory.mktemp("draw") / "draw"
    run("go", "build", "-o", program, "./conformance/draw", cwd=ROOT, CGO_ENABLED="0")
    return lambda cases: json.loads(run(program, stdin=json.dumps(cases).encode())[0])


def exact(text):
    """Reads JSON with exact fractions, since in floats 0.07 is no multiple of 0.01."""
    return json.loads(text, parse_float=decimal.Decimal)


def search(pattern, text):
    """Searches with Python's engine, or with one for ECMA-262 if Python cannot read the pattern."""
    try:
        return re.search(pattern, text)
    except re.error:
        return regress.Regex(pattern, "u").find(text)


def check_pattern(validator, pattern, instance, schema):
    if isinstance(instance, str) and search(pattern, instance) is None:
        yield jsonschema.ValidationError(f"{instance!r} does not match {pattern!r}")


def faults(schema, texts):
    """Returns what jsonschema, with its formats, has against some texts."""
    base = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    kind = jsonschema.validators.extend(base, {"pattern": check_pattern})
    validator = kind(exact(json.dumps(schema)), format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER)
    with decimal.localcontext(prec=500):
        return [f"{text}: {error.message}" for text in texts for error in validator.iter_errors(exact(text))]


def check_generated(draw, schemas):
    """Returns the texts drawn for each schema that is accepted."""
    results = dict(zip(schemas, draw([{"schema": schema, "draws": DRAWS} for schema in schemas.values()]), strict=True))
    refused = {name: result["refusal"] for name, result in results.items() if result["refusal"]}
    drawn = {name: result["drawn"] for name, result in results.items() if name not in refused}
    print(f"{len(drawn)} of {len(schemas)} schemas accepted, {sum(map(len, drawn.values()))} texts drawn; {refused}")
    assert len(drawn) >= 0.98 * len(schemas), refused
    assert {name: result["fault"] for name, result in results.items() if result["fault"]} == {}
    assert [name for name, texts in drawn.items() if not texts] == []
    assert {name: found[0] for name, texts in drawn.items() if (found := faults(schemas[name], texts))} == {}
    return drawn


class Color(enum.Enum):
    RED = "red"
    GREEN = "green"
    BLUE = "blue"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 10


class Point(BaseModel):
    model_config = ConfigDict(frozen=True)
    x: int
    y: int = 0


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=0, le=9)


class Dog(BaseModel):
    model_config = ConfigDict(extra="forbid")
    kind: Literal["dog", "wolf"]
    tricks: list[str] = Field(default=[], max_length=3)


class Tree(BaseModel):
    name: str
    children: list["Tree"] = []


class Sum(BaseModel):
    left: "Sum | int"
    right: "Sum | int"


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, int]
    first_name: str = Field(alias='first "name"')


Item = TypeVar("Item")


class Page(BaseModel, Generic[Item]):
    items: list[Item]
    next: str | None = None


class Movie(TypedDict, total=False):
    title: str
    year: int


class Pair(NamedTuple):
    key: str
    value: float = 0


@dataclass
class Span:
    start: datetime.date
    length: datetime.timedelta


class Order(BaseModel):
    id: uuid.UUID
    email: pydantic.EmailStr
    site: pydantic.HttpUrl | None = None
    total: decimal.Decimal = Field(max_digits=8, decimal_places=2)
    tags: set[Color]
    stock: dict[Color, pydantic.NonNegativeInt]
    placed: datetime.datetime


def field(kind, **constraints):
    return Annotated[kind, Field(**constraints)]


Pet = field(Cat | Dog, discriminator="kind")

NAMED_TYPES = """AnyUrl AwareDatetime EmailStr FiniteFloat HttpUrl IPvAnyAddress IPvAnyInterface JsonValue
    NameEmail NegativeFloat NegativeInt NonNegativeFloat NonPositiveInt PositiveFloat PositiveInt SecretStr StrictBool
    StrictFloat StrictInt UUID1 UUID4 UUID5 UUID7 Base64Bytes""".split()  # noqa: SIM905

PYDANTIC_TYPES = [
    *(getattr(pydantic, name) for name in NAMED_TYPES),
    *(str, int, float, bool, bytes, None, Any, list, dict, uuid.UUID, pathlib.Path, re.Pattern),
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta),
    *(ipaddress.IPv4Address, ipaddress.IPv6Address, ipaddress.IPv4Interface, ipaddress.IPv6Interface),
    *(Color, Level, Point, Cat, Dog, Pet, Tree, Sum, Open, Page[Point], Movie, Pair, Span),
    *(Literal["a"], Literal[1, "a", None, True], int | str | None, Cat | Dog, Color | None, list[Pet], deque[int]),
    *(set[int], set[str], set[float], set[bool], set[Color], set[uuid.UUID], set[tuple[int, str]], set[datetime.date]),
    *(frozenset[Level], frozenset[frozenset[Color]], tuple[()], tuple[int, str], tuple[float, ...], list[list[float]]),
    *(dict[str, int], dict[Color, Point], dict[Literal["a", "b"], bool], dict[uuid.UUID, int], dict[str, list[Pet]]),
    dict[datetime.date, float],
    dict[field(str, min_length=2, max_length=3), int],
    dict[field(str, pattern=r"^x_[a-z]+$"), int],
    field(dict[str, int], min_length=2, max_length=3),
    field(dict[Color, int], min_length=3),
    field(list[int], min_length=2, max_length=4),
    field(set[Color], min_length=3),
    field(set[field(int, ge=0, le=12)], min_length=10),
    field(set[field(str, max_length=1)], min_length=4),
    field(int, multiple_of=7, gt=100, lt=1000),
    field(int, ge=-(2**63), lt=2**63),
    field(float, multiple_of=0.5, ge=-10, le=10),
    field(float, multiple_of=0.01, gt=0, le=1000),
    field(float, gt=0, lt=1),
    field(float, ge=1e-9, le=1e-3),
    field(float, ge=-273.15),
    field(str, min_length=1, max_length=10),
    field(str, max_length=100_000),
    field(str, pattern=r"^\+?[1-9]\d{1,14}$"),
    field(str, pattern=r"^\w+\s\W$"),
    field(str, pattern=r"\d", max_length=5),
    field(str, pattern=r"^[a-z]+$", min_length=3, max_length=8),
    field(str, pattern=r"(?i)^(yes|no)$"),
    field(str, pattern=r"^\p{Lu}\p{Ll}+$"),
    field(pydantic.EmailStr, max_length=20),
]

# These have rules that their schemas do not state, so pydantic may refuse what the schema allows.
UNDERSTATED_TYPES = [
    *(pydantic.PastDate, pydantic.FutureDatetime, pydantic.NaiveDatetime, pydantic.AnyHttpUrl, pydantic.PostgresDsn),
    *(pydantic.Json[int], pydantic.FilePath, pydantic.IPvAnyNetwork, complex, dict[int, str], dict[Level, str]),
    *(decimal.Decimal, Order, field(decimal.Decimal, gt=0), field(decimal.Decimal, decimal_places=3)),
    field(decimal.Decimal, max_digits=5, decimal_places=2),
    set[Point],
    pydantic.ByteSize,
]


def test_pydantic_accepts_what_is_drawn_for_its_schemas(draw):
    adapters, understated = {}, set()
    for index, kind in enumerate(PYDANTIC_TYPES + UNDERSTATED_TYPES):
        # Within a model a type may go under $defs, and a default and a description stand beside its $ref.
        holder = pydantic.create_model(
            "Holder", one=(kind, Field(description="One")), other=(kind | None if kind else kind, None)
        )
        own = {f"{index} {kind}": TypeAdapter(kind), f"{index} {kind} in a model": TypeAdapter(holder)}
        adapters |= own
        if index >= len(PYDANTIC_TYPES):
            understated |= own.keys()
    drawn = check_generated(draw, {name: adapter.json_schema() for name, adapter in adapters.items()})
    rejected = {}
    for name in drawn.keys() - understated:
        for text in drawn[name]:
            try:
                adapters[name].validate_json(text)
            except pydantic.ValidationError as error:
                rejected[name] = f"{text}: {error.errors()[0]['msg']}"
    assert not rejected, "\n".join(map(str, rejected.items()))


def test_zods_schemas_are_held(draw, tmp_path):
    if not shutil.which("npm"):
        pytest.skip("npm is needed to install zod")
    shutil.copytree(ROOT / "conformance/schemas", tmp_path, dirs_exist_ok=True)
    run("npm", "install", "--no-audit", "--no-fund", "--ignore-scripts", cwd=tmp_path)
    check_generated(draw, json.loads(run("node", "zod.js", cwd=tmp_path)[0]))


def test_no_invalid_instance_of_the_json_schema_test_suite_gets_through(draw):
    folder = pathlib.Path(os.environ.get("ZQ_TEST_DATA") or ROOT.parent / "shared/data") / "JSON-Schema-Test-Suite"
    files = sorted((folder / "tests/draft2020-12").glob("*.json"))
    if not files:
        pytest.skip(f"{folder.name} is outside data and is not here: set ZQ_TEST_DATA to the folder that holds it")
    groups = [group | {"file": file.stem} for file in files for group in json.loads(file.read_text())]
    cases = [
        {"schema": group["schema"], "draws": 5, "texts": [json.dumps(test["data"]) for test in group["tests"]]}
        for group in groups
    ]
    results = list(zip(groups, draw(cases), strict=True))
    accepted = [(group, result) for group, result in results if not result["refusal"]]
    tried = [
        (group, test, taken)
        for group, result in accepted
        for test, taken in zip(group["tests"], result["accepted"], strict=True)
    ]
    valid = [taken for _, test, taken in tried if test["valid"]]
    let_through = [(group["description"], test["data"]) for group, test, taken in tried if taken and not test["valid"]]
    print(
        f"{len(accepted)} of {len(groups)} schemas accepted; of their instances {len(let_through)} of "
        f"{len(tried) - len(valid)} invalid let through, and {sum(valid)} of {len(valid)} valid accepted"
    )
    assert let_through == []
    assert [result["fault"] for _, result in accepted if result["fault"]] == []
    # The validator's patternProperties has only Python's engine, which lacks \p.
    judged = [(group, result) for group, result in accepted if r"\\p{" not in json.dumps(group["schema"])]
    assert [fault for group, result in judged for fault in faults(group["schema"], result["drawn"])] == []
    assert len(accepted) >= 0.7 * len(groups)
    assert sum(valid) >= 0.5 * len(valid)
