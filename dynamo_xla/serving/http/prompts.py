"""From a request's messages or text to tokens that fit the model."""

from collections.abc import Sequence
from typing import Any

from starlette.responses import Response

from dynamo_xla.integrations.chat import Generation
from dynamo_xla.integrations.chat_template import BadChat
from dynamo_xla.serving.http import bodies, tool_requests
from dynamo_xla.serving.http.completion_requests import (
    Conversation,
    DetokenizeRequest,
    GenerationRequest,
    TokenizeRequest,
)
from dynamo_xla.serving.http.tool_requests import Tool
from dynamo_xla.serving.settings import RequestError

#: A prompt with more characters than both of these allow is not even tokenised.
_CHARACTERS_PER_TOKEN, _ALWAYS_TOKENISED = 32, 1 << 20
_TOO_LONG = "context_length_exceeded"


class Prompts:
    def __init__(self, task: Generation, context: int, vocabulary: int) -> None:
        self._task, self._context, self._vocabulary = task, context, vocabulary

    def of_chat(self, request: Conversation, tools: Sequence[Tool]) -> list[int]:
        messages = [message.for_template() for message in request.messages]
        described = [tool.for_template() for tool in tools]
        self._limit_characters(len(str(messages)), "messages")
        tool_requests.limit_size(described, "tools")
        continues, opens_turn = request.continue_final_message, request.add_generation_prompt
        try:
            template = self._task.template
            shaped, given = self._task.tool_use.for_template(messages, described)
            tokens = template.encode(
                shaped,
                template.reasoning_arguments(request.reasoning_effort)
                | request.chat_template_kwargs,
                given,
                add_generation_prompt=not continues if opens_turn is None else opens_turn,
                continue_final_message=continues,
            )
        except BadChat as error:
            raise RequestError(str(error), param="messages") from None
        return self._task.framed(tokens) if request.add_special_tokens else tokens

    def of_text(self, given: Any, add_special_tokens: bool) -> list[int]:
        """`given` is a text, or tokens already."""
        self._limit_characters(len(given), "prompt")
        return self._task.encode(given, add_special_tokens) if isinstance(given, str) else given

    def fitted(self, request: GenerationRequest, tokens: list[int], field: str) -> list[int]:
        """The prompt, truncated if the request says so, and checked against the model's limits."""
        context, most = self._context, request.most_tokens
        most = 1 if most is None else most
        # An encoder's prompt has the context to itself, and the answer follows a start token.
        has_encoder = self._task.start_token is not None
        room = context if has_encoder else context - most
        if kept := request.truncate_prompt_tokens:
            kept = max(room, 1) if kept == -1 else kept
            tokens = tokens[-kept:] if request.truncation_side == "left" else tokens[:kept]
        if not tokens:
            raise RequestError("The prompt is empty.", param=field)
        named = {"logit_bias": request.logit_bias, "stop_token_ids": request.stop_token_ids}
        for name, ids in ((field, tokens), *named.items()):
            self._require_known([*ids], name)
        if len(tokens) > room or most >= context:
            raise RequestError(
                f"The prompt has {len(tokens)} tokens and the answer up to {most}, but the "
                f'context holds {context}. Shorten the prompt, or lower "max_tokens".',
                param=field,
                code=_TOO_LONG,
            )
        return tokens

    async def tokenize(self, request: TokenizeRequest) -> Response:
        return await bodies.in_thread(self._tokenized, request)

    def _tokenized(self, request: TokenizeRequest) -> Any:
        if (request.prompt is None) == (not request.messages):
            raise RequestError('Give either "prompt" or "messages".', param="prompt")
        tokens = (
            self.of_chat(request, request.tools)
            if request.messages
            else self.of_text(request.prompt, request.add_special_tokens is not False)
        )
        names = (
            self._task.tokenizer.convert_ids_to_tokens(tokens)
            if request.return_token_strs
            else None
        )
        return {
            "count": len(tokens),
            "max_model_len": self._context,
            "tokens": tokens,
            "token_strs": names,
        }

    async def detokenize(self, request: DetokenizeRequest) -> Response:
        self._require_known(request.tokens, "tokens")
        return await bodies.in_thread(
            lambda: {"prompt": self._task.vocabulary.text(request.tokens)}
        )

    def _require_known(self, tokens: Sequence[int], field: str) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self._vocabulary:
            message = f'Token ids in "{field}" must be from 0 to {self._vocabulary - 1}.'
            raise RequestError(message, param=field)

    def _limit_characters(self, count: int, field: str) -> None:
        if count > max(self._context * _CHARACTERS_PER_TOKEN, _ALWAYS_TOKENISED):
            message = f"The prompt has {count} characters, and the context {self._context} tokens."
            raise RequestError(f"{message} Shorten it.", 400, field, _TOO_LONG)
