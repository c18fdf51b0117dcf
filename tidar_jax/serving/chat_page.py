"""`GET /`: a chat page in one static file. It holds nothing private, so it needs no API key."""

import base64
import hashlib
import re
from pathlib import Path

import fastapi
from fastapi.responses import HTMLResponse

PAGE = Path(__file__).with_suffix(".html").read_text("utf-8")


def _hash_of(tag: str) -> str:
    [content] = re.findall(rf"<{tag}\b[^>]*>(.*?)</{tag}>", PAGE, re.DOTALL)
    return f"'sha256-{base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()}'"


POLICY = (
    f"default-src 'none'; script-src {_hash_of('script')}; style-src {_hash_of('style')}; "
    "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'"
)
"""Only the page's own script and style apply, it can call only this server, and the browser refuses
to parse any string as HTML."""
HEADERS = {
    "Content-Security-Policy": POLICY,
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
router = fastapi.APIRouter()


@router.api_route("/", methods=["GET", "HEAD"])
async def chat_page() -> HTMLResponse:
    return HTMLResponse(PAGE, headers=HEADERS)
