"""Switches on the spans of the frameworks that are installed, without their content, unless they are on already."""

import logging
import os
import sys
from collections.abc import Iterator
from importlib import import_module, metadata
from typing import Any

logger = logging.getLogger("tallystick")

# By the framework's distribution: OpenInference's name for it, its instrumentor, and OpenLLMetry's name.
_INSTRUMENTORS = {
    "langchain-core": ("langchain", "LangChainInstrumentor", "LangchainInstrumentor"),
    "openai-agents": ("openai_agents", "OpenAIAgentsInstrumentor", "OpenAIAgentsInstrumentor"),
}
_CLIENTS = {
    "openai": ("openai", "OpenAIInstrumentor", "OpenAIInstrumentor"),
    "anthropic": ("anthropic", "AnthropicInstrumentor", "AnthropicInstrumentor"),
}
_SELF_INSTRUMENTED = ("pydantic-ai-slim", "strands-agents")
_CONTENT = (
    *("hide_inputs", "hide_outputs", "hide_prompts", "hide_choices", "hide_retrieval_documents"),
    *("hide_llm_invocation_parameters", "hide_llm_tools", "hide_embeddings_text", "hide_embeddings_vectors"),
)


def switch_on() -> Iterator[str]:
    """Yields the package that each framework lacks."""
    if _is_installed("pydantic-ai-slim"):
        _pydantic_ai()
    if os.environ.get("OPENAI_AGENTS_DISABLE_TRACING", "").lower() in ("1", "true") and _is_installed("openai-agents"):
        logger.warning(
            "With OPENAI_AGENTS_DISABLE_TRACING the Agents SDK makes no spans, so none of its runs is recorded. "
            "To stop only its export to OpenAI, call agents.set_trace_processors([]) before instrument()."
        )
    has_a_framework = any(map(_is_installed, (*_INSTRUMENTORS, *_SELF_INSTRUMENTED)))
    for framework, (name, ours, theirs) in (_INSTRUMENTORS if has_a_framework else _CLIENTS).items():
        package = f"openinference-instrumentation-{name.replace('_', '-')}"
        if not _is_installed(framework) or _is_on(f"opentelemetry.instrumentation.{name}", theirs):
            continue
        if not _is_installed(package):
            logger.warning(
                "%s is installed, but makes no spans without its instrumentor: install %s", framework, package
            )
            yield package
        elif not _is_on(module := f"openinference.instrumentation.{name}", ours):
            settings = import_module("openinference.instrumentation").TraceConfig
            config = settings(**{name: True for name in _CONTENT if name in settings.__dataclass_fields__})
            # Not exclusive, so that the OpenAI SDK keeps the processors that it has.
            getattr(import_module(module), ours)().instrument(config=config, exclusive_processor=False)


def _is_installed(distribution: str) -> bool:
    return any(metadata.distributions(name=distribution))


def _is_on(module: str, name: str) -> bool:
    instrumentor: Any = getattr(sys.modules.get(module), name, None)
    return bool(getattr(getattr(instrumentor, "_instance", None), "is_instrumented_by_opentelemetry", False))


def _pydantic_ai() -> None:
    pydantic_ai = import_module("pydantic_ai")
    if not getattr(pydantic_ai.Agent, "_instrument_default", False):
        settings = pydantic_ai.InstrumentationSettings(include_content=False, include_binary_content=False)
        pydantic_ai.Agent.instrument_all(settings)
