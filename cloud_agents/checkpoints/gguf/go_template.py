"""A layout as a template in Go's language, which is all that older releases of Ollama read.

It is built as a list of actions, and all of the model's own text is quoted inside them.
"""

import re

from cloud_agents.checkpoints.gguf.layout import Layout, ToolLayout
from cloud_agents.system.text import shared_start

Actions = list[str]

# Go writes JSON without spaces, and escapes these. The model was taught Python's JSON.
_ESCAPED = {"\\u003c": "<", "\\u003e": ">", "\\u0026": "&"}
# Newer releases prefer the file's own Jinja template, unless ours has one of these words.
_KEEPS_JINJA_OUT = r"(?<=tool)_(?=response)|(?<=TOOL)_(?=RESULTS)"


def go_template(layout: Layout) -> str:
    actions = [*_define_join(layout), *_head(layout), *_turns(layout)]
    tag = ""
    if isinstance(layout, ToolLayout):
        for indent in {0, layout.indent}:
            actions += _define_json(indent)
        # Ollama takes this text for the start of a call. Out here, the condition never holds.
        tag = f"{{{{ if .ToolCalls }}}}{_call_tag(layout)}{{{{ end }}}}"
    return tag + "\n".join(f"{{{{- {action} }}}}" for action in actions)


def quoted(text: str) -> str:
    """Return a Go string, in which nothing can end the Modelfile's template or be an action."""
    special = rf'["\\\x00-\x1f\x7f]|{_KEEPS_JINJA_OUT}'
    return '"' + re.sub(special, lambda found: f"\\x{ord(found[0]):02x}", text) + '"'


def _call_tag(layout: ToolLayout) -> str:
    """Return what a call begins with, up to its JSON or its name."""
    call, answer = layout.joins["user>name"], layout.joins["user>text"]
    return re.split('[{"]', call[shared_start(call, answer) :])[0].strip()


def _if(*cases: tuple[str, Actions], otherwise: Actions | None = None) -> Actions:
    actions = []
    for index, (condition, body) in enumerate(cases):
        actions += [f"{'else if' if index else 'if'} {condition}", *body]
    return [*actions, *(["else", *otherwise] if otherwise else []), "end"]


def _define_join(layout: Layout) -> Actions:
    """A long conversation may be cut to begin with an answer. Its first user then says nothing."""
    joins = dict(layout.joins)
    for name, text in layout.joins.items():
        if "user>" in name:
            joins[name.replace("user>", "head>")] = text
    cases = ((f'eq . "{name}"', [quoted(text)]) for name, text in joins.items())
    return ['define "join"', *_if(*cases), "end"]


def _slot(name: str, *actions: str) -> Actions:
    return [f'template "join" (print $at ">{name}")', f'$at = "{name}"', *actions]


def _head(layout: Layout) -> Actions:
    def written(pieces: list[str]) -> Actions:
        slots = [piece if index % 2 else None for index, piece in enumerate(pieces)]
        actions = [
            [".System"] if slot else [quoted(text)]
            for slot, text in zip(slots, pieces, strict=True)
        ]
        if isinstance(layout, ToolLayout) and "tool" in slots:
            first = slots.index("tool")  # The text between the two trial tools parts them all.
            each = [*_if(("$n", actions[first + 1])), *_tool(layout)]
            actions[first : first + 3] = [["range $n, $tool := .Tools", *each, "end"]]
        return [action for group in actions for action in group]

    conditions = {
        (True, True): "and .System .Tools",
        (False, True): ".Tools",
        (True, False): ".System",
    }
    cases = ((how, written(layout.heads[k])) for k, how in conditions.items() if k in layout.heads)
    return _if(*cases, otherwise=written(layout.heads[False, False]))


def _turns(layout: Layout) -> Actions:
    roles = {"user": _slot("user", "$turn.Content"), "assistant": _slot("text", "$turn.Content")}
    if isinstance(layout, ToolLayout):
        result = (
            'template "json0" (json $turn.Content)' if layout.has_json_results else "$turn.Content"
        )
        roles["tool"] = _slot("result", result)
        answer = roles["assistant"]
        roles["assistant"] = _if(("$turn.ToolCalls", _calls(layout)), otherwise=answer)
    return [
        "$last := -1",
        "range $i, $turn := .Messages",
        *_if(('eq $turn.Role "user"', ["$last = $i"])),
        "end",
        '$at := "head"',
        "range $i, $turn := .Messages",
        *_if(*((f'eq $turn.Role "{role}"', body) for role, body in roles.items())),
        "end",
        *_slot("end"),
    ]


def _calls(layout: ToolLayout) -> Actions:
    text = _if(("$turn.Content", _slot("text", "$turn.Content")))
    if layout.has_json_arguments:
        built = _object("$call.Function.Arguments", "$order")
        arguments = ['$json := ""', *built, *_slot("arguments", 'template "json0" $json')]
    else:
        is_text = 'eq (printf "%T" $value) "string"'
        value = _if((is_text, ["$value"]), otherwise=['template "json0" (json $value)'])
        member = [*_slot("key", "$key"), *_slot("value", *value)]
        arguments = _members("$call.Function.Arguments", "$order", member)
    is_called = "eq .Function.Name $call.Function.Name"
    return [
        *_if(("gt $i $last", ['$at = print "last " $at'])),
        *(text if "text>name" in layout.joins else []),
        "range $call := $turn.ToolCalls",
        "$order := $.None",
        "range $.Tools",
        *_if((is_called, ["$order = .Function.Parameters.Required"])),
        "end",
        *_slot("name", "$call.Function.Name"),
        *arguments,
        "end",
    ]


def _tool(layout: ToolLayout) -> Actions:
    """Write a tool's keys in the usual order, which is not Ollama's."""

    def add(*parts: str) -> str:
        return f"$json = print $json {' '.join(parts)}"

    def member(key: str, value: str) -> Actions:
        return _if((value, [add(f'`,"{key}":`', f"(json {value})")]))

    wrapped = [r'$json = print `{"type":"function","function":` $json "}"']
    return [
        "$schema := .Function.Parameters",
        '$json := print `{"name":` (json .Function.Name)',
        *member("description", ".Function.Description"),
        add('`,"parameters":{"type":`', "(json $schema.Type)", '`,"properties":`'),
        *_object("$schema.Properties", "$schema.Required"),
        *member("required", "$schema.Required"),
        *member("items", "$schema.Items"),
        *member("$defs", "$schema.Defs"),
        add('"}}"'),
        *(wrapped if layout.wraps_tools else []),
        f'template "json{layout.indent}" $json',
    ]


def _members(mapping: str, first: str, body: Actions) -> Actions:
    """Do `body` for each `$key` and `$value`.

    Ollama sorts a mapping's keys. The list of required parameters is all that is left of their
    order, so those come `first`.
    """
    each = f"range $key, $value := {mapping}"
    return [
        *(f"range $wanted := {first}", each, *_if(("eq $key $wanted", body)), "end", "end"),
        each,
        "$is_left := true",
        *(f"range {first}", *_if(("eq . $key", ["$is_left = false"])), "end"),
        *_if(("$is_left", body)),
        "end",
    ]


def _object(mapping: str, first: str) -> Actions:
    """Add the mapping to `$json`."""
    member = ['$json = print $json $comma (json $key) ":" (json $value)', '$comma = ","']
    opening, closing = (f'$json = print $json "{brace}"' for brace in "{}")
    return [opening, '$comma := ""', *_members(mapping, first, member), closing]


def _define_json(indent: int) -> Actions:
    """Define a template that writes Go's JSON as Python's. It has to go byte by byte."""

    def begins(text: str) -> str:
        return f'eq (printf "%.{len(text)}s" $rest) {quoted(text)}'

    def take(text: str, written: str) -> Actions:
        return [written, f"$rest = slice $rest {len(text)}"]

    deeper = f"$line = print $line {quoted(' ' * indent)}"
    shallower = f"$line = slice $line 0 (len (slice $line {indent}))"
    outside = [(begins(":"), take(":", '": "'))]
    if indent:
        outside += [
            *((begins(empty), take(empty, quoted(empty))) for empty in ("{}", "[]")),
            *((begins(c), [deeper, *take(c, f'print "{c}" $line')]) for c in "{["),
            *((begins(c), [shallower, *take(c, f'print $line "{c}"')]) for c in "}]"),
        ]
    outside.append((begins(","), take(",", 'print "," $line')))
    copy = take("x", "slice $rest 0 1")
    escapes = _if(
        *((begins(code), take(code, quoted(sign))) for code, sign in _ESCAPED.items()),
        otherwise=take("xx", "slice $rest 0 2"),
    )
    return [
        f'define "json{indent}"',
        *("$rest := .", "$in_text := false", f"$line := {quoted(chr(10) if indent else ' ')}"),
        "range len .",
        *_if(
            ("not $rest", ["break"]),
            (begins('"'), ["$in_text = not $in_text", *copy]),
            (begins("\\"), escapes),
            ("$in_text", copy),
            *outside,
            otherwise=copy,
        ),
        "end",
        "end",
    ]
