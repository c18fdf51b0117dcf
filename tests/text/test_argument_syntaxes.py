"""Python's and Gemma 4's arguments: what their grammars allow is read back as the right JSON."""

import ast
import json

import jsonschema
import pytest

from tests.text.walks import allows, random_texts
from tidar_jax.text import schemas
from tidar_jax.text.call_arguments import reader_of

PROPERTIES = {
    "text": {"type": "string", "maxLength": 6},
    "code": {"type": "string", "pattern": "^[a'\"\\\\]{2}$"},
    "mode": {"enum": ["it's", 'a "b" ń', 2, None, False, {"a b": [True, "c"]}]},
    "tags": {"type": "array", "items": {"enum": ["a", "b"]}, "uniqueItems": True},
    "size": {"type": "integer", "minimum": -3, "maximum": 30},
    "pair": {
        "type": "object",
        "additionalProperties": {"type": "boolean"},
        "maxProperties": 1,
        "propertyNames": {"maxLength": 3},
    },
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["mode"]}


def read(syntax, schema, pieces):
    reader, result, left = reader_of(syntax, schema), "", ""
    for piece in pieces:
        more, left = reader.read(left + piece)
        result += more
    assert reader.is_complete and not left
    return result + "}"


def as_python_reads_it(text):
    constants = {"true": True, "false": False, "null": None}

    class Constants(ast.NodeTransformer):
        def visit_Name(self, node):
            return ast.Constant(constants[node.id])

    keywords = ast.parse(f"f{text}", mode="eval").body.keywords
    return {each.arg: ast.literal_eval(Constants().visit(each.value)) for each in keywords}


@pytest.mark.parametrize("syntax", ["compact", "python", "gemma"])
def test_whatever_the_grammar_allows_fits_the_schema_whole_and_streamed(syntax):
    closers = {"python": b"'\")]}", "gemma": b'<|">]}:'}.get(syntax, b'"]}')
    schema = schemas.of_arguments(PARAMETERS)
    for text in random_texts(schema.lark(syntax), 25, closers=closers):
        whole = read(syntax, schema, [text])
        assert read(syntax, schema, text) == whole
        jsonschema.validate(json.loads(whole), PARAMETERS)
        # Python has no `\/` and no surrogate pairs, and takes a newline only as an escape.
        if syntax == "python" and not any(s in text.lower() for s in ("\\/", "\\ud", "\n")):
            assert json.loads(whole) == as_python_reads_it(text)


@pytest.mark.parametrize(
    ("syntax", "text", "value"),
    [
        ("python", "()", {}),
        ("python", "(a='1\n\"2\"\\'\\\\',b=[None, true])", {"a": '1\n"2"\'\\', "b": [None, True]}),
        ("python", '(a={\'b\': "\'", "c": 1e-05})', {"a": {"b": "'", "c": 1e-5}}),
        ("python", "(a=[1, 2), b=3)", None),
        ("python", "(a=Oslo)", None),
        ("gemma", "{}", {}),
        ("gemma", '{a:<|"|>\\n<|"<|"|>, b:None}', {"a": '\\n<|"', "b": None}),
        ("gemma", '{<|"|>a:b<|"|>:{c d:<|"|><|"|>}}', {"a:b": {"c d": ""}}),
        ("gemma", '{a:<|"|>b<|"|>c<|"|>}', None),
        ("gemma", '{a:"b"}', None),
    ],
)
def test_arguments_of_any_type(syntax, text, value):
    schema = schemas.of_arguments({"type": "object"})
    assert allows(schema.lark(syntax), text) == (value is not None)
    if value is not None:
        assert read(syntax, schema, text) == json.dumps(value)


def test_gemma_s_quote_cannot_end_a_string_early_or_be_part_of_it():
    long = {"type": "string", "minLength": 3, "maxLength": 5000}
    lark = schemas.of_arguments({"properties": {"a": long}}).lark("gemma")
    for text, fits in [('<<|<|"<|"|', True), ("ab", False), ('a<|"|>bc', False)]:
        assert allows(lark, f'{{a:<|"|>{text}<|"|>}}') == fits


def test_a_key_that_cannot_stand_bare_is_quoted():
    schema = schemas.of_arguments({"properties": {"a=b:c": {"type": "integer"}}})
    for syntax, text in [("python", "('a=b:c'=1)"), ("gemma", '{<|"|>a=b:c<|"|>:1}')]:
        assert allows(schema.lark(syntax), text) and read(syntax, schema, text) == '{"a=b:c": 1}'
