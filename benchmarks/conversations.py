"""Conversations on which to score models. Another model writes them, so none is its own judge."""

import json
from pathlib import Path

import numpy as np

import jaxquant as jq

WRITER = "HuggingFaceTB/SmolLM2-360M-Instruct"
_FILE = Path("build", "conversations.jsonl")
_TURNS = (
    ("How do I get better at chess?", "Which openings suit a beginner, and why?"),
    ("What is the difference between a stock and a bond?", "Which is safer when I retire?"),
    ("Tell me a story about a fox who is afraid of the dark.", "Now give it a different ending."),
    ("My laptop gets very hot. What can I do?", "Is it dangerous to open it myself?"),
    ("Why did the Roman Empire fall?", "What was daily life like for ordinary people then?"),
    ("Help me plan a birthday party for a six-year-old.", "Write the invitation for me."),
    ("Why is the sky blue?", "Then why are sunsets red? Explain it step by step."),
    ("I can't sleep and I feel stressed all the time.", "What could an evening routine be?"),
)


def file() -> Path:
    """JSON lines with `messages`. They are written on first use."""
    if not _FILE.exists():
        model = jq.llm.load(WRITER)
        tokens = np.zeros((1, 2), int)
        params = jq.quantize_params(model.logits, model.params, tokens, format="int8")
        lines = []
        for seed, questions in enumerate(_TURNS):
            chat = model.chat(params, max_tokens=300, seed=seed, compute="int8")
            for question in questions:
                list(chat.reply(question))
            lines.append(json.dumps({"messages": chat.messages}) + "\n")
        _FILE.parent.mkdir(exist_ok=True)
        _FILE.write_text("".join(lines))
    return _FILE
