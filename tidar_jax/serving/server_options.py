"""The options of `tidar serve --http`. Importing them does not need the optional HTTP packages."""

import re
from pathlib import Path
from typing import Annotated

from pydantic import Field, field_validator

from tidar_jax.errors import Section

HOST_AND_PORT = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+|\*))(?::\d*)?")


def host_name(host: str) -> str:
    """The name or IP address in a `Host` header, without its port. Empty if it is malformed."""
    found = HOST_AND_PORT.fullmatch(host.lower())
    return (found[1] or found[2]).removesuffix(".") if found else ""


class ServerOptions(Section):
    host: str = Field(default="127.0.0.1", min_length=1, description="the address to listen on")
    port: int = Field(
        default=8000, ge=0, le=65535, description="the port to listen on; 0 picks a free one"
    )
    api_key: list[Annotated[str, Field(min_length=1)]] = Field(
        default=[], description="a key that clients may send; repeat it, or set TIDAR_API_KEY"
    )
    served_name: str | None = Field(
        default=None, min_length=1, description="the model's name for clients; by default --model"
    )
    cors: list[str] = Field(
        default=[], description="an origin whose web pages may call the server, or * for all"
    )
    allowed_host: list[str] = Field(
        default=[], description="a host name by which clients may reach the server, or * for all"
    )
    max_context: int | None = Field(
        default=None, ge=2, description="the maximum length of a prompt plus its reply, in tokens"
    )
    max_queue: int = Field(
        default=256,
        ge=1,
        description="the maximum number of unfinished replies; further requests get 429",
    )
    max_request_bytes: int = Field(
        default=16 << 20,
        ge=1,
        description="the maximum size of a request body; larger requests get 413",
    )
    max_stored_bytes: int = Field(
        default=64 << 20,
        ge=0,
        description="the memory for stored responses of /v1/responses; 0 stores none",
    )
    record: str | None = Field(
        default=None,
        min_length=1,
        description="a JSONL file to append every prompt and reply to, for `tidar teach --answers`",
    )

    @property
    def record_path(self) -> Path | None:
        return Path(self.record).expanduser() if self.record else None

    @field_validator("cors")
    @classmethod
    def _as_browsers_send_them(cls, origins: list[str]) -> list[str]:
        return [origin.rstrip("/").lower() for origin in origins]

    @field_validator("allowed_host")
    @classmethod
    def _as_names(cls, hosts: list[str]) -> list[str]:
        for host in hosts:
            if not host_name(host):
                raise ValueError(f"{host!r} is not a host name, such as models.example.com")
        return [host_name(host) for host in hosts]
