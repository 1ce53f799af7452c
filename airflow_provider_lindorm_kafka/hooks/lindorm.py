"""The hook for the `lindorm` connection."""

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from airflow.providers.apache.hive.hooks.hive import HiveServer2Hook

from ..core.arguments import parse_flag
from ..core.errors import (
    ConflictingArgumentsError,
    ConnectionUnavailableError,
    InvalidArgumentError,
    InvalidConnectionError,
    LoadError,
    StatementError,
)
from ..core.kafka.credentials import replace_secrets
from ..core.kafka.options import parse_kafka_options
from ..core.kafka.reader import KafkaReader
from ..core.kafka.spark_reader import SparkKafkaReader
from ..core.session.endpoint import LINDORM_PORT, Endpoint, normalize_extra, parse_endpoint
from ..core.session.isolation import require_isolated_session
from ..core.session.known_settings import KnownSettings
from ..core.session.settings import (
    DEFAULT_SETTINGS,
    SAFETY_SETTINGS,
    SessionSettings,
    is_static_setting_error,
    select_presets,
)
from ..core.session.variables import collect_variables, require_variables
from ..core.sql.script import split_statements
from ..core.sql.session import DYNAMIC_OVERWRITE, apply_settings, require_fixed_settings
from ..core.sql.template import TableName, bind_parameters
from ..core.window import parse_duration
from ..task import create_masked_secrets
from .connections import get_connection, require_allowed_addresses, require_connection
from .kafka import KafkaOffsetsHook
from .session import LindormSession

if TYPE_CHECKING:
    from ..clients.thrift import ThriftSession
    from ..core.config import ConnectionSettings

HIVESERVER2_PORT = 10000


class LindormHook(HiveServer2Hook):
    """Runs Spark SQL on Lindorm's compute engine, or on any Spark Thrift server.

    :param lindorm_conn_id: the id of a `lindorm` or `hiveserver2` connection to the Thrift server
    :param kafka_conn_id: the id of a `kafka` connection
    :param kafka_options: options for Spark's Kafka source, such as `minPartitions`, or consumer properties with the
        prefix `kafka.`; not templated
    :param session_conf: Spark settings for each session; not templated
    :param schema: the default database; by default the connection's
    """

    conn_name_attr = "lindorm_conn_id"
    default_conn_name = "lindorm_default"
    conn_type = "lindorm"
    hook_name = "Lindorm (Spark SQL)"

    def __init__(
        self,
        lindorm_conn_id: str = default_conn_name,
        *,
        kafka_conn_id: str = KafkaOffsetsHook.default_conn_name,
        kafka_options: Mapping[str, object] | None = None,
        session_conf: Mapping[str, object] | None = None,
        schema: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(lindorm_conn_id, **kwargs)
        self.schema = schema  # SQLExecuteQueryOperator puts its `database` here
        self.kafka = KafkaOffsetsHook(kafka_conn_id)
        self.secrets = create_masked_secrets()
        self.sends_kafka_secrets = True  # required by `LindormSession.create_kafka_table`
        self._kafka_options = kafka_options
        self._session_conf = session_conf or {}
        self._sessions: WeakSet[ThriftSession] = WeakSet()
        self._is_cancelled = False

    @classmethod
    def get_connection(cls, conn_id: str) -> Any:
        return get_connection(conn_id)

    @contextmanager
    def session(self) -> Iterator[LindormSession]:
        """Open a session, in which temporary tables persist and INSERT OVERWRITE is a dynamic overwrite."""
        with self._open_kafka_session({}) as session:
            yield session

    def open_load_session(self) -> AbstractContextManager[LindormSession]:
        """Open a session for generated statements only, which starts with the settings that most loads need."""
        from ..core.pipeline.pipeline import LOAD_SETTINGS  # imported late to keep DAG parsing fast

        return self._open_kafka_session(LOAD_SETTINGS)

    @contextmanager
    def _open_kafka_session(self, presets: Mapping[str, str]) -> Iterator[LindormSession]:
        # Secrets must be sent when the session opens, but an invalid Kafka connection fails only create_kafka_table.
        options: Mapping[str, str] = {}
        deferred_error: Exception = ConflictingArgumentsError(
            "This session has no Kafka credentials.", "Set sends_kafka_secrets to True."
        )
        if self.sends_kafka_secrets:
            try:
                options = self.get_source_options()
            except Exception as error:
                deferred_error = error

        def get_source_options() -> Mapping[str, str]:
            if not options:
                raise deferred_error
            return options

        session = self._open_session(None, DYNAMIC_OVERWRITE, options, requires_isolation=True, presets=presets)
        with closing(session):
            yield LindormSession(session, self.open_log, get_source_options, self.secrets)

    @contextmanager
    def open_log(self) -> Iterator[KafkaReader]:
        """Open a reader of offsets and records: through the brokers or, with `engine_only`, a separate session."""
        retention = self._get_kafka_extra("kafka_retention")
        retention_ms = None if retention is None else parse_duration("kafka_retention", retention)
        if self.engine_only:
            options = self.get_source_options()
            with closing(self._open_session(None, {}, options, requires_isolation=True)) as session:
                yield SparkKafkaReader(session, options, retention_ms)
        else:
            with self.kafka.open_kafka_reader(retention_ms) as reader:
                yield reader

    @property
    def engine_only(self) -> bool:
        """Whether the worker reads Kafka only through Spark."""
        return parse_flag("engine_only", self._extra.get("engine_only", False))

    def get_conn(self, schema: str | None = None) -> ThriftSession:
        return self._open_session(schema, {})

    def cancel(self) -> None:
        """Cancel the running statements, and reject later ones."""
        self._is_cancelled = True
        for session in list(self._sessions):
            session.cancel()

    def get_source_options(self) -> dict[str, str]:
        """Return the options for Spark's Kafka source. Secrets are references to session variables."""
        return dict(self._source_options)

    @cached_property
    def _source_options(self) -> dict[str, str]:
        addresses = self._get_kafka_extra("kafka_bootstrap_servers")
        secrets_file = self._get_kafka_extra("kafka_secrets_file")
        override = {"kafka.bootstrap.servers": addresses} if addresses else {}
        options = self.kafka.build_spark_options(
            override | parse_kafka_options(self._kafka_options), self.secrets, secrets_file
        )
        return replace_secrets(options)

    @property
    def user_settings(self) -> dict[str, object]:
        """The Spark settings in the JDBC URL and in `session_conf`."""
        if not isinstance(self._session_conf, Mapping):
            raise InvalidArgumentError(
                "session_conf is not a dict.", 'Write it as in {"spark.sql.shuffle.partitions": 50}.'
            )
        if unset := [key for key, value in self._session_conf.items() if value is None]:
            raise InvalidArgumentError(f"session_conf has no value for {unset[0]}.", "Set one, or remove the setting.")
        return {**self.get_endpoint().settings, **self._session_conf}

    def get_connection_settings(self) -> ConnectionSettings:
        from ..core.config import ConnectionSettings  # imported late to keep DAG parsing fast

        return ConnectionSettings(self.get_ledger_database(), self.get_source_options(), self.user_settings)

    def get_ledger_database(self) -> TableName:
        from ..core.ledger import DEFAULT_DATABASE  # imported late to keep DAG parsing fast

        return TableName.parse(self._extra.get("ledger_database") or DEFAULT_DATABASE)

    @staticmethod
    def split_sql_string(sql: str, strip_semicolon: bool = False) -> list[str]:
        return list(split_statements(sql))

    # The base class's methods use the database `default` regardless of the connection, and bind no parameters.
    def get_df(  # type: ignore[override]
        self, sql: str, schema: str = "", *args: Any, parameters: Any = None, **kwargs: Any
    ) -> Any:
        return super().get_df(bind_parameters(sql, parameters), schema, *args, **kwargs)

    def get_pandas_df(self, sql: str, *args: Any, **kwargs: Any) -> Any:
        return self.get_df(sql, *args, **kwargs)

    def get_results(self, sql: str | list[str], schema: str = "", *args: Any, **kwargs: Any) -> dict[str, Any]:
        return super().get_results(sql, schema, *args, **kwargs)

    def get_records(self, sql: str | list[str], parameters: Any = None, **kwargs: Any) -> Any:
        statements = [bind_parameters(statement, parameters) for statement in ([sql] if isinstance(sql, str) else sql)]
        return self.get_results(statements, **kwargs)["data"]

    def to_csv(self, sql: str, csv_filepath: str, schema: str = "", *args: Any, **kwargs: Any) -> None:
        super().to_csv(sql, csv_filepath, schema, *args, **kwargs)

    def _get_results(
        self, sql: str | list[str], schema: str = "", fetch_size: int | None = None, hive_conf: Any = None
    ) -> Iterator[Any]:
        """Yield the last statement's columns, then its rows. The base class yields none for DESCRIBE or a comment."""
        with closing(self._open_session(schema, hive_conf or {})) as session, closing(session.cursor()) as cursor:
            cursor.arraysize = fetch_size or cursor.arraysize
            for statement in [sql] if isinstance(sql, str) else sql:
                cursor.execute(statement)
            yield cursor.description or []
            if cursor.description:
                yield from cursor

    def _open_session(
        self,
        schema: str | None,
        settings: Mapping[str, str],
        source_options: Mapping[str, str] | None = None,
        *,
        requires_isolation: bool = False,
        presets: Mapping[str, str] | None = None,
    ) -> ThriftSession:
        """:param presets: settings that the caller will apply, and that the open-session request may define earlier"""
        from ..clients.thrift import ThriftSession  # imported late to keep DAG parsing fast

        user_settings = self.user_settings
        require_fixed_settings(SAFETY_SETTINGS, {**settings, **user_settings})
        defaults = {key: value for key, value in {**DEFAULT_SETTINGS, **settings}.items() if key not in user_settings}
        session_settings = SessionSettings({**defaults, **self._session_conf})
        self.secrets.add_settings(session_settings.values)
        variables = collect_variables([*session_settings.references.values(), *(source_options or {}).values()])
        endpoint = self.get_endpoint(schema)
        require_allowed_addresses(self.get_conn_id(), str(endpoint))

        def connect(variables: Mapping[str, str]) -> ThriftSession:
            try:
                session = ThriftSession(endpoint, self.secrets, {**session_settings.engine_settings, **variables})
            except StatementError as error:
                if not (session_settings.engine_settings and is_static_setting_error(error)):
                    raise
                session = ThriftSession(endpoint, self.secrets, variables)  # Spark's own server starts no engine
            self._sessions.add(session)
            return session

        start_time, session = time.monotonic(), connect(variables)
        try:
            if self._is_cancelled:
                raise ConnectionUnavailableError("The task was cancelled.", "Run it again.")
            if requires_isolation:
                listed = require_isolated_session(session, lambda: closing(connect({})), variables)
                if presets:
                    presets = {key: presets[key] for key in presets if key not in user_settings}
                    presets = {**presets, **SAFETY_SETTINGS, **defaults}
                    if presets := select_presets(presets, listed, time.monotonic() - start_time):
                        try:
                            session.reopen(presets)
                        except LoadError:  # a gateway can restrict what a session is opened with
                            session.close()
                            return self._open_session(schema, settings, source_options, requires_isolation=True)
                        listed = dict(session.execute(t"SET"))
                    session.known_settings = KnownSettings(listed)
            apply_settings(session, SAFETY_SETTINGS)
            if variables:
                require_variables(session)
            session_settings.apply_to(session)
        except BaseException:
            session.close()
            raise
        return session

    def get_endpoint(self, schema: str | None = None) -> Endpoint:
        connection = self._airflow_connection
        if connection.extra and not self._extra:
            _require_json(self.get_conn_id(), connection.extra)
        return parse_endpoint(
            host=connection.host,
            port=connection.port,
            login=connection.login,
            password=connection.password,
            schema=schema or self.schema or connection.schema,
            extra=self._extra,
            default_port=HIVESERVER2_PORT if connection.conn_type == HiveServer2Hook.conn_type else LINDORM_PORT,
        )

    def _get_kafka_extra(self, name: str) -> Any:
        """Return an extra that is either one value for all `kafka` connections or a dict by connection id."""
        value = self._extra.get(name)
        return value.get(self.kafka.kafka_conn_id) if isinstance(value, Mapping) else value

    @cached_property
    def _extra(self) -> dict[str, Any]:
        try:
            return normalize_extra(self._airflow_connection.extra_dejson)
        except InvalidConnectionError:  # the connection does not exist, and reading from the brokers needs none
            return {}

    @cached_property
    def _airflow_connection(self) -> Any:
        with require_connection(self.get_conn_id(), "lindorm", "lindorm_conn_id"):
            return self.connection


def _require_json(conn_id: str, extra: str) -> None:
    """Reject invalid JSON, which Airflow reads as an empty extra, without its TLS settings."""
    try:
        json.loads(extra)
    except json.JSONDecodeError as error:
        raise InvalidConnectionError(
            f"The extra of connection {conn_id!r} is not valid JSON: {error}.", 'Write it as in {"tls": true}.'
        ) from None
