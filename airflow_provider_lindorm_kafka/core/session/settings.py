"""Applies a session's Spark settings without putting a secret into a statement or an error."""

import logging
import re
from collections.abc import Mapping

from ..errors import InvalidArgumentError, NonRetryableError, StatementError
from ..sql.session import SqlSession, StatementKind, format_setting
from ..sql.template import Identifier, quote_identifier
from .secrets import SECRET_PATTERN, is_public_setting, is_public_value
from .variables import create_reference, execute_with_references

logger = logging.getLogger(__name__)

# The core and static settings. The other SQL settings would become the defaults of all sessions of a new engine.
_ENGINE_SETTING = re.compile(
    r"""kyuubi\.|spark\.(?!sql\.)
    |spark\.sql\.(?:extensions|queryExecutionListeners|metadataCacheTTLSeconds|filesourceTableRelationCacheSize
        |(?:streaming\.)?ui\.(?:enabled|retained)|codegen\.(?:cache|comments)|sources\.schemaStringLengthThreshold
        |\w+\.maxThreadThreshold)""",
    re.VERBOSE,
)
_NEW_ENGINE_SETTING = re.compile(r"(?i)engine\.(?:share\.level=CONNECTION|pool\.size=[1-9])")
MIN_ENGINE_START_SECONDS = 5


class SessionSettings:
    """Spark settings. A value that may be secret is sent in session variables, to which its SET statement refers.

    `engine_settings` also belong in the open-session request, from which a gateway configures a new engine. They
    exclude secrets, because it logs that engine's command line.
    """

    def __init__(self, settings: Mapping[str, object]) -> None:
        self.values = {key: format_setting(value) for key, value in settings.items()}
        self.engine_settings = {
            key: value
            for key, value in self.values.items()
            if _ENGINE_SETTING.match(key) and is_public_value(key, value)
        }
        self.references = {
            key: create_reference(quote_identifier(value))
            for key, value in self.values.items()
            if not is_public_setting(key) and key not in self.engine_settings
        }

    def apply_to(self, session: SqlSession) -> None:
        for key, value in self.values.items():
            token = self.references.get(key) or t"{Identifier(value)}"
            try:
                execute_with_references(session, [t"SET {Identifier(key)} = ", token], StatementKind.SETUP)
            except StatementError as error:
                if is_static_setting_error(error) and key in self.engine_settings:
                    logger.info("%s in session_conf applies only if this session has started the engine.", key)
                    continue
                if not isinstance(error, NonRetryableError) and "IllegalArgumentException" not in error.trace:
                    raise
                cause = error.cause
                if key in self.references and value:
                    cause = re.sub(rf"(?<!\w){re.escape(value)}(?!\w)", "***", cause)
                remediation = f"Correct or remove {key} in session_conf."
                if is_static_setting_error(error):
                    remediation = (
                        f"{key} applies only when an engine starts, and its value may be secret. Set it in Spark's "
                        "configuration, or after the ? of the connection's jdbc_url, which is sent unchanged."
                    )
                raise InvalidArgumentError(cause, remediation) from None


def select_presets(
    settings: Mapping[str, str], server_settings: Mapping[str, str], open_seconds: float
) -> dict[str, str]:
    """Return those of `settings` to send in a second open-session request, which is much faster than their SETs.

    The first request must not have them: they would change a shared session, or become the defaults of a new engine.
    So there are none if a second session may start an engine too. A value that the server configures is left to SET.

    :param open_seconds: the time that the first session took to open and to list `server_settings`
    """
    if open_seconds > MIN_ENGINE_START_SECONDS or any(
        _NEW_ENGINE_SETTING.search(f"{key}={value}") for key, value in server_settings.items()
    ):
        return {}
    # SET lists a value that matches Spark's redaction pattern as asterisks, so the result could not be verified.
    return {key: value for key, value in settings.items() if key not in server_settings and value != SECRET_PATTERN}


def is_static_setting_error(error: StatementError) -> bool:
    """Return whether a running engine has rejected a core or static setting."""
    return "Cannot modify the value" in error.cause


# Quoting and redaction depend on these, so they are set first and users cannot change them.
SAFETY_SETTINGS = {
    "spark.sql.variable.substitute": "false",  # otherwise ${...} is replaced inside string literals
    "spark.sql.parser.escapedStringLiterals": "false",
    "spark.sql.redaction.string.regex": SECRET_PATTERN,  # keeps secrets out of Spark's log
}
DEFAULT_SETTINGS = {
    "spark.sql.thriftServer.interruptOnCancel": "true",
    # The deprecated fetcher needs a consumer group, and takes minutes to report a missing topic.
    "spark.sql.streaming.kafka.useDeprecatedOffsetFetching": "false",
    "hive.exec.dynamic.partition.mode": "nonstrict",
    "spark.sql.debug.maxToStringFields": "100000",  # otherwise DESCRIBE truncates a wide struct
}
