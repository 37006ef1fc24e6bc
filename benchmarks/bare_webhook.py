"""The yardstick of `benchmarks.webhook`: a Flask route that commits one row, under the bot's own gunicorn."""

import sqlite3
import sys
import threading
from contextlib import nullcontext

import psycopg
from flask import Flask, request

from bot.web.app import Gunicorn
from bot.web.listening import listen


def create_app(database: str) -> Flask:
    app, own = Flask(__name__), threading.local()
    is_sqlite = "://" not in database
    # Left to SQLite, waiting writers sleep and poll, and the yardstick would be a slack one.
    turn = threading.Lock() if is_sqlite else nullcontext()

    def connect() -> sqlite3.Connection | psycopg.Connection:
        return sqlite3.connect(database, timeout=60) if is_sqlite else psycopg.connect(database)

    with connect() as connection:
        if is_sqlite:
            connection.execute("PRAGMA journal_mode=WAL")
        connection.execute("CREATE TABLE events (body bytea)")

    @app.post("/webhook")
    def receive() -> tuple[str, int]:
        body = request.get_data()
        if not hasattr(own, "connection"):
            own.connection = connect()
        with turn:
            own.connection.execute(f"INSERT INTO events VALUES ({'?' if is_sqlite else '%s'})", [body])
            own.connection.commit()
        return "", 202

    return app


if __name__ == "__main__":
    Gunicorn(listen("127.0.0.1", int(sys.argv[1])), lambda: create_app(sys.argv[2])).run()
