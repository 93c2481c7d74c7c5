"""One answer in each model's layout."""

import json

from turnout._serve.calls import wide

ARGUMENTS = {"city": "Zürich <1>", "zip": "8001", "days": 3, "where": {"x": [1.5, None]}}
PROPERTIES = {
    "city": {"type": "string"},
    "zip": {"type": "string"},
    "days": {"type": "integer"},
    "where": {"$ref": "#/$defs/Point"},
}
TOOLS = [
    {"type": "function", "function": {"name": "get_weather", "parameters": {"properties": PROPERTIES}}},
    {"type": "function", "function": {"name": "now"}},
]
CALLS = [("get_weather", ARGUMENTS), ("now", {})]
AS_JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
AS_LIST = json.dumps([{"name": name, "arguments": arguments} for name, arguments in CALLS])


def tagged(form):
    return "".join(
        form.format(
            key, value if isinstance(value, str) else json.dumps(value), json.dumps(type(value) is str)
        )
        for key, value in ARGUMENTS.items()
    )


# What the tokenizers of MiniMax, Gemma and Mistral have as single tokens.
TOKENS = [
    *("<minimax:tool_call>", "</minimax:tool_call>"),
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
    *("[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]"),
]
ANALYSIS = "<|channel|>analysis<|message|>Let me see.<|end|><|start|>assistant"
# name: (how its chat template ends, what the model writes, the content and the calls to be found)
FORMATS = {
    "gpt-oss": (
        "<|start|>assistant",
        f"{ANALYSIS}<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>"
        f"{AS_JSON}<|call|>made up",
        "",
        CALLS[:1],
    ),
    "gpt-oss-recipient-first": (
        "<|start|>assistant",
        f"{ANALYSIS}<|channel|>commentary<|message|>One moment.<|end|><|start|>assistant"
        f" to=functions.get_weather<|channel|>commentary json<|message|>{AS_JSON}<|call|>",
        "One moment.",
        CALLS[:1],
    ),
    "gpt-oss-answer": (
        "<|start|>assistant",
        f"{ANALYSIS}<|channel|>final<|message|>Mail to=me, ünd so on.",
        "Mail to=me, ünd so on.",
        [],
    ),
    "glm-5": (
        "{# <arg_key> #}<|assistant|><think>",
        "Let me see.</think>One moment.<tool_call>get_weather"
        + tagged("<arg_key>{}</arg_key><arg_value>{}</arg_value>")
        + "</tool_call><tool_call>now</tool_call>",
        "One moment.",
        CALLS,
    ),
    "glm-4.5": (
        "{# <arg_key> #}<|assistant|>",
        "\n<think>Let me see.</think>\n<tool_call>get_weather\n"
        + tagged("<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n")
        + "</tool_call>\n<tool_call>now\n</tool_call>",
        "",
        CALLS,
    ),
    "deepseek-r1": (
        wide("{# ```json #}<¦Assistant¦><think>"),
        wide(
            "Let me see.</think>\n\nOne moment.<¦tool~calls~begin¦>"
            f"<¦tool~call~begin¦>function<¦tool~sep¦>get_weather\n```json\n{AS_JSON}\n```<¦tool~call~end¦>\n"
            "<¦tool~call~begin¦>function<¦tool~sep¦>now\n```json\n{}\n```<¦tool~call~end¦><¦tool~calls~end¦>"
        ),
        "One moment.",
        CALLS,
    ),
    "deepseek-v3.1": (
        wide("<¦Assistant¦><think>"),
        wide(
            "Let me see.</think><¦tool~calls~begin¦>"
            f"<¦tool~call~begin¦>get_weather<¦tool~sep¦>{AS_JSON}<¦tool~call~end¦>"
            "<¦tool~call~begin¦>now<¦tool~sep¦>{}<¦tool~call~end¦><¦tool~calls~end¦>"
        ),
        "",
        CALLS,
    ),
    "deepseek-v3.2": (
        "{# DSML #}</function_results>\n\n<think>",
        wide(
            'Let me see.</think>One moment.\n\n<¦DSML¦function_calls>\n<¦DSML¦invoke name="get_weather">\n'
            + tagged('<¦DSML¦parameter name="{0}" string="{2}">{1}</¦DSML¦parameter>\n')
            + '</¦DSML¦invoke>\n<¦DSML¦invoke name="now">\n</¦DSML¦invoke>\n</¦DSML¦function_calls>'
        ),
        "One moment.",
        CALLS,
    ),
    "qwen3": (
        "{# <think> #}<|im_start|>assistant\n\n",
        "<think>Let me see.</think>\n\nOne moment."
        f'\n<tool_call>\n{{"name": "get_weather", "arguments": {AS_JSON}}}\n</tool_call>'
        '\n<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>\n',
        "One moment.",
        CALLS,
    ),
    "qwen3-coder": (
        "{# <function= #}<|im_start|>assistant\n<think>",
        "Let me see.</think>One moment.\n\n<tool_call>\n<function=get_weather>\n"
        + tagged("<parameter={}>\n{}\n</parameter>\n")
        + "</function>\n</tool_call>\n<function=now>\n</function>\n</tool_call>",
        "One moment.",
        CALLS,
    ),
    "kimi-k2": (
        "{# <think> #}<|im_assistant|>assistant<|im_middle|>",
        "<think>Let me see.</think>One moment.<|tool_calls_section_begin|>"
        f"<|tool_call_begin|>functions.get_weather:0<|tool_call_argument_begin|>{AS_JSON}<|tool_call_end|>"
        "<|tool_call_begin|>functions.now:1<|tool_call_argument_begin|>{}<|tool_call_end|>"
        "<|tool_calls_section_end|>",
        "One moment.",
        CALLS,
    ),
    "mixtral": ("[/INST]", f"<think>Let me see.</think>[TOOL_CALLS] {AS_LIST}", "", CALLS),
    "mistral-small-4": (
        "{# [THINK] [ARGS] #}[/TOOL_RESULTS]",
        f"[THINK]Let me see.[/THINK]One moment.[TOOL_CALLS]get_weather[ARGS]{AS_JSON}"
        "[TOOL_CALLS]now[ARGS]{}",
        "One moment.",
        CALLS,
    ),
    "deepseek-v4": (
        wide("{# DSML <tool_result> #}<¦Assistant¦><think>"),
        wide(
            'Let me see.</think>One moment.\n\n<¦DSML¦tool_calls>\n<¦DSML¦invoke name="get_weather">\n'
            + tagged('<¦DSML¦parameter name="{0}" string="{2}">{1}</¦DSML¦parameter>\n')
            + '</¦DSML¦invoke>\n<¦DSML¦invoke name="now">\n</¦DSML¦invoke>\n</¦DSML¦tool_calls>'
        ),
        "One moment.",
        CALLS,
    ),
    "minimax-m2": (
        "]~b]ai\n<think>",
        'Let me see.</think>\n\nOne moment.\n<minimax:tool_call>\n<invoke name="get_weather">\n'
        + tagged('<parameter name="{}">{}</parameter>\n')
        + '</invoke>\n<invoke name="now">\n</invoke>\n</minimax:tool_call>',
        "One moment.",
        CALLS,
    ),
    "gemma-4": (
        "{# <|channel>thought #}<|turn>model\n\n",
        "<|channel>thought\nLet me see.<channel|>One moment.<|tool_call>call:get_weather"
        '{city:<|"|>Zürich <1><|"|>,days:3,where:{x:[1.5,null]},zip:<|"|>8001<|"|>}<tool_call|>'
        "<|tool_call>call:now{}<tool_call|>",
        "One moment.",
        CALLS,
    ),
    "granite": ("<|end_of_role|>", f"<think>Let me see.</think><|tool_call|>{AS_LIST}", "", CALLS),
}
