"""Anthropic's client is built as OpenAI's is."""

from flownb.adapters.openai import ModelClient

ADAPTER = ModelClient()
