import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from flyvla.config.chat_client import ChatClientConfig
from flyvla.datamodules.reasoning.chat_client import ChatClient
from flyvla.errors import UserError


@pytest.mark.parametrize(
    ("content_type", "body"),
    [("text/html", b"<html></html>"), ("application/json", b"{}"), ("application/json", b"[]")],
)
def test_response_that_is_not_chat_completion_raises_user_error(content_type, body):
    class RequestHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.send_header("Content-Type", content_type)
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), RequestHandler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        client = ChatClient(ChatClientConfig(url=f"http://127.0.0.1:{server.server_port}", model="tutor"), "teacher")
        with pytest.raises(UserError, match="usually ends in /v1"):
            client.request_completion("Hello.")
