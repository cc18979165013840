"""MLflow's own server, with keep_view.js added to its page. It runs without the rest of runner."""

from pathlib import Path
from typing import Any


def create_app() -> Any:
    # Imported here because MLflow's launcher imports this module too, only to inspect it.
    from flask import Response, request
    from mlflow.server import app
    from mlflow.server.fastapi_app import create_fastapi_app

    script = Path(__file__).with_name("keep_view.js").read_text(encoding="utf-8")
    page = Path(str(app.static_folder), "index.html").read_text(encoding="utf-8")
    page = page.replace("</head>", f"<script>{script}</script></head>")

    @app.before_request
    def serve_page() -> Response | None:
        return Response(page, headers={"Cache-Control": "no-cache"}) if request.path == "/" else None

    return create_fastapi_app(app)
