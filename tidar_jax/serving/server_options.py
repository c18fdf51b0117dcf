"""The options of `tidar serve --http`, apart from the HTTP stack, which may not be installed."""

from pydantic import Field

from tidar_jax.errors import Section

ROWS_CPU, ROWS_ACCELERATOR = 8, 64


class ServerOptions(Section):
    host: str = Field(default="127.0.0.1", min_length=1, description="the address to listen on")
    port: int = Field(default=8000, ge=0, le=65535, description="0 takes a free one")
    api_key: str | None = Field(
        default=None, min_length=1, description="what clients must send; or set TIDAR_API_KEY"
    )
    served_name: str | None = Field(
        default=None, min_length=1, description="the model's name for clients; by default --model"
    )
    cors: list[str] = Field(
        default=[], description="an origin whose web pages may call the server, or * for all"
    )
    max_context: int | None = Field(
        default=None, ge=2, description="the longest prompt with its reply"
    )
    max_queue: int = Field(default=256, ge=1, description="the most unfinished replies; then 429")
    max_request_bytes: int = Field(default=1 << 20, ge=1, description="the largest body; then 413")
