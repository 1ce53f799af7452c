"""A HiveServer2 session that is both a DB-API connection and a `SqlSession`."""

import logging
import ssl
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import islice
from string.templatelib import Template
from typing import Any

from pyhive import hive
from pyhive.exc import OperationalError
from TCLIService import TCLIService, ttypes
from thrift.protocol.TBinaryProtocol import TBinaryProtocol
from thrift.Thrift import TException
from thrift.transport.TSocket import TSocket
from thrift.transport.TSSLSocket import TSSLSocket
from thrift_sasl import TSaslClientTransport

from ..core.errors import (
    AuthenticationError,
    ConnectionUnavailableError,
    InvalidConnectionError,
    LeaseExpiredError,
    LoadError,
    StatementError,
)
from ..core.session.absence import run_verifying_absence
from ..core.session.diagnosis import classify_error
from ..core.session.endpoint import PLAIN_AUTH_REMEDIATION, Endpoint
from ..core.session.heartbeat import send_due_heartbeats
from ..core.session.known_settings import KnownSettings
from ..core.session.row_limit import RowLimitGuard
from ..core.session.secrets import Secrets
from ..core.sql.script import is_set_command
from ..core.sql.session import Row, Statement, render_statement
from ..core.sql.template import TableName, bind_parameters
from ..core.window import get_time_ms

logger = logging.getLogger(__name__)
# At DEBUG, PyHive logs whole responses, which echo statements and settings.
logging.getLogger(hive.__name__).addFilter(lambda record: not hasattr(record.msg, "thrift_spec"))

CONNECT_TIMEOUT_SECONDS = 12
RESPONSE_TIMEOUT_SECONDS = 600  # a cold start can delay a response by five minutes
PROGRESS_INTERVAL_SECONDS = 30
FETCH_SIZE = 10_000

_State = ttypes.TOperationState
_ACTIVE_STATES = (_State.INITIALIZED_STATE, _State.PENDING_STATE, _State.RUNNING_STATE)


class ThriftSession(hive.Connection):
    """Sends each write once. Any interruption cancels the statement, whose outcome is then unknown.

    `variables` are defined by the open-session request, so that no statement contains their values, or so that they
    configure the engine that a gateway starts.
    """

    def __init__(self, endpoint: Endpoint, secrets: Secrets, variables: Mapping[str, str] | None = None) -> None:
        self.endpoint = endpoint
        self.secrets = secrets
        self.running_operation: ttypes.TOperationHandle | None = None
        self.is_closed = False
        self.known_settings: KnownSettings | None = None
        self._row_limit_guard = RowLimitGuard(self._fetch_rows)
        secrets.add(endpoint.password)
        secrets.add_settings(endpoint.settings)
        self._initial_settings = {**endpoint.settings, **(variables or {})}
        self._database = TableName.parse(endpoint.database).sql[1:-1]  # PyHive adds the outer quotes
        self._open_session(_OpenTransport(_open_transport(endpoint, RESPONSE_TIMEOUT_SECONDS)), self._initial_settings)

    def reopen(self, settings: Mapping[str, str]) -> None:
        """Replace the session by one that also has `settings`. The same connection reaches the same server."""
        # The server ends a connection's latest session when its socket closes, and forgets that one at CloseSession.
        with self.translate_errors():
            hive._check_status(self.client.CloseSession(ttypes.TCloseSessionReq(self.sessionHandle)))
        self._open_session(self._transport, {**settings, **self._initial_settings})
        if self._row_limit_guard.has_removed_limit:
            self._row_limit_guard = RowLimitGuard(self._fetch_rows)

    def _open_session(self, transport: _OpenTransport, settings: Mapping[str, str]) -> None:
        with self.translate_errors():
            super().__init__(
                thrift_transport=transport,
                username=self.endpoint.username,
                database=self._database,
                configuration={f"set:hiveconf:{key}": value for key, value in settings.items()},
            )

    def cursor(self, *args: Any, **kwargs: Any) -> Cursor:
        return Cursor(self, FETCH_SIZE)

    def execute(self, statement: Template | Statement | str, max_rows: int | None = None) -> list[Row]:
        """Run one statement to completion and return its rows. A `str` is sent unchanged."""
        sql = render_statement(statement)
        if isinstance(statement, Statement) and statement.deadline_ms and get_time_ms() > statement.deadline_ms:
            raise LeaseExpiredError("The run's lease expired before a statement was sent.", "Run the task again.")
        fetch_rows = partial(self._row_limit_guard.fetch_complete_rows, sql, max_rows)
        if self.known_settings and not self.is_closed:
            fetch_rows = partial(self.known_settings.execute, sql, fetch_rows)
        if isinstance(statement, Statement) and not statement.verifies_absence:
            return fetch_rows()
        return run_verifying_absence(self, sql, fetch_rows)

    def _fetch_rows(self, sql: str, max_rows: int | None) -> list[Row]:
        with closing(self.cursor()) as cursor:
            cursor.redacts_settings = False  # the caller needs the actual values
            cursor.verifies_absence = False  # `execute` decides that
            cursor.execute(sql)
            return list(islice(cursor, max_rows)) if max_rows != 0 and cursor.description else []

    def cancel(self) -> None:
        """Cancel the running statement and reject later ones. A signal handler or another thread can call this."""
        self.is_closed = True
        if (operation := self.running_operation) is not None:
            # Use a new connection, because the session's may be broken or in use.
            with (
                suppress(LoadError, TException, OSError),
                closing(_open_transport(self.endpoint, CONNECT_TIMEOUT_SECONDS)) as transport,
            ):
                client = TCLIService.Client(TBinaryProtocol(transport))  # PyHive's types predate the accelerated one
                client.CancelOperation(ttypes.TCancelOperationReq(operation))

    def close(self) -> None:
        # An error can be ignored, because the server also ends a session whose socket closes.
        with suppress(LoadError), self.translate_errors():
            super().close()
        self.is_closed = True
        self._transport.close()

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Replace PyHive's errors, which quote whole requests, with redacted `LoadError`s."""
        if self.is_closed:
            raise ConnectionUnavailableError(
                f"The session with {self.endpoint} was cancelled or closed.", "Run the task again."
            )
        try:
            yield
        except OperationalError as error:
            status = error.args[0].status
            trace = "\n".join([status.errorMessage or "", *(status.infoMessages or [])[:1]])
            raise classify_error(trace, self.secrets.redact) from None
        except (TException, OSError, EOFError) as error:
            self.cancel()
            raise ConnectionUnavailableError(
                f"The connection to the Thrift server at {self.endpoint} was lost: {self.secrets.redact(str(error))}.",
                "A statement that was running may or may not have finished. Run the task again.",
            ) from None
        except StatementError:
            raise
        except BaseException:
            self.cancel()
            raise


class Cursor(hive.Cursor):
    """Replaces PyHive's cursor, which logs statements with their secrets and cannot be cancelled while it blocks."""

    _connection: ThriftSession
    _data: deque[Row]
    _redacts_rows = False
    redacts_settings = True
    verifies_absence = True

    def execute(self, operation: str, parameters: Any = None, **kwargs: Any) -> None:
        sql = bind_parameters(operation, parameters)
        if self.verifies_absence:
            run_verifying_absence(self._connection, sql, partial(self._run_statement, sql))
        else:
            self._run_statement(sql)

    def _run_statement(self, sql: str) -> None:
        session = self._connection
        self._redacts_rows = self.redacts_settings and is_set_command(sql)
        if logger.isEnabledFor(logging.DEBUG):
            logger.debug("Running %s", session.secrets.redact(sql))
        with session.translate_errors():
            self._reset_state()
            self._state = self._STATE_RUNNING
            # Spark cancels only an asynchronous statement when this process is killed.
            response = session.client.ExecuteStatement(
                ttypes.TExecuteStatementReq(session.sessionHandle, sql, runAsync=True)
            )
            hive._check_status(response)
            session.running_operation = self._operationHandle = response.operationHandle
            status = self._wait_for_completion()
        session.running_operation = None
        if status.operationState == _State.ERROR_STATE:
            raise classify_error(status.errorMessage or "no error message", session.secrets.redact)
        if status.operationState != _State.FINISHED_STATE:
            state = _State._VALUES_TO_NAMES[status.operationState].removesuffix("_STATE").lower()
            raise ConnectionUnavailableError(
                f"The statement ended as {state}, so its outcome is unknown.", "Run the task again."
            )

    def close(self) -> None:
        with suppress(LoadError), self._connection.translate_errors():
            super().close()

    @property
    def description(self) -> Any:
        with self._connection.translate_errors():
            return super().description

    def _fetch_more(self) -> None:
        with self._connection.translate_errors():
            try:
                super()._fetch_more()
            except TypeError:  # Spark 3.5 returns no column list for DDL
                self._state = self._STATE_FINISHED
        if self._redacts_rows:
            self._data = deque(map(self._connection.secrets.redact_setting, self._data))

    def _wait_for_completion(self) -> ttypes.TGetOperationStatusResp:
        start_time = report_time = time.monotonic()
        while (status := self._poll_status()).operationState in _ACTIVE_STATES:
            if self._connection.is_closed:  # cancelled before the operation handle was known
                raise ConnectionUnavailableError(
                    "The statement was cancelled, so its outcome is unknown.", "Run the task again."
                )
            elapsed = time.monotonic() - start_time
            if time.monotonic() - report_time >= PROGRESS_INTERVAL_SECONDS:
                report_time = time.monotonic()
                logger.info("The statement is still running after %.0f s.", elapsed)
            time.sleep(min(elapsed / 50, 1))  # Spark long-polls, but a gateway may return at once
        return status

    def _poll_status(self) -> ttypes.TGetOperationStatusResp:
        try:
            send_due_heartbeats()
        finally:  # their statements have replaced it
            self._connection.running_operation = self._operationHandle
        return self.poll(get_progress_update=False)


class _OpenTransport:
    """Wraps an authenticated transport, which PyHive would open a second time."""

    def __init__(self, transport: TSaslClientTransport) -> None:
        self.read, self.readAll, self.close = transport.read, transport.readAll, transport.close
        self.write, self.flush = transport.write, transport.flush

    def open(self) -> None:
        pass


class _TlsSocket(TSSLSocket):
    """Makes `close` idempotent. The base class raises on a second call, and after a failed handshake."""

    def close(self) -> None:
        if self.handle:
            super().close()


def _open_transport(endpoint: Endpoint, timeout_seconds: float) -> TSaslClientTransport:
    if endpoint.tls:
        try:
            context = ssl.create_default_context(cafile=endpoint.tls_ca_file)
        except OSError as error:
            raise InvalidConnectionError(
                f"tls_ca_file {endpoint.tls_ca_file!r} is not a readable PEM file: {error}.",
                "Use a file that exists on every worker, or omit tls_ca_file to trust the system's CAs.",
            ) from None
        # The context verifies the host name, so Thrift's callback is redundant.
        socket = _TlsSocket(
            endpoint.host, endpoint.port, ssl_context=context, socket_keepalive=True, validate_callback=lambda *_: None
        )
    else:
        socket = TSocket(endpoint.host, endpoint.port, socket_keepalive=True)
    credentials = {"username": endpoint.username, "password": endpoint.password or "anonymous"}
    transport = TSaslClientTransport(
        lambda: hive.get_installed_sasl(endpoint.host, "PLAIN", **credentials), "PLAIN", socket
    )
    socket.setTimeout(CONNECT_TIMEOUT_SECONDS * 1000)
    try:
        transport.open()
    except (TException, OSError) as error:
        socket.close()
        raise _translate_connect_error(endpoint, error) from None
    socket.setTimeout(timeout_seconds * 1000)
    return transport


def _translate_connect_error(endpoint: Endpoint, error: Exception) -> LoadError:
    reason = getattr(error, "inner", None) or error
    if "Unsupported mechanism" in str(error):
        return InvalidConnectionError(
            f"The Thrift server at {endpoint} does not support SASL PLAIN.", PLAIN_AUTH_REMEDIATION
        )
    if "Bad status" in str(error):
        return AuthenticationError(
            f"The Thrift server at {endpoint} rejected the credentials of {endpoint.username!r}.",
            "Correct the login and password of the connection.",
        )
    if isinstance(reason, ssl.SSLCertVerificationError):
        return AuthenticationError(
            f"The certificate of the Thrift server at {endpoint} is not trusted: {reason.verify_message}.",
            "Set tls_ca_file to its CA, and use a host that the certificate names.",
        )
    return ConnectionUnavailableError(
        f"The Thrift server at {endpoint} cannot be reached: {reason}.",
        "Check the connection's host, port and TLS setting, and that the server's allow-list includes this worker.",
    )
