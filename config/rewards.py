"""The rewards of config/grpo.yaml. They have the form that TRL's have."""

Chat = list[dict[str, str]]


def sentence(completions: list[Chat], **columns: object) -> list[float]:
    """Give half for a verb, and half more for an end. These are first steps towards `obeys`."""
    texts = [answer["content"] for (answer,) in completions]
    return [(" are " in text) * (1 + text.endswith(".")) / 2 for text in texts]


def obeys(completions: list[Chat], topic: list[str], **columns: object) -> list[float]:
    """Give 1 to a sentence of five to ten words that says what the row's topic is.

    Without the check of its first words, the model learns to answer "Rivers in ten words."
    """
    texts = [answer["content"].lower() for (answer,) in completions]
    return [
        float(
            text.startswith(f"{word} are ") and text.endswith(".") and 5 <= len(text.split()) <= 10
        )
        for text, word in zip(texts, topic, strict=True)
    ]
