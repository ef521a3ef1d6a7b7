"""Sorts each database's error codes into the kinds of failure that we handle."""

import re
from enum import Enum, auto

import sqlalchemy as sa


class Failure(Enum):
    """The kinds of database error that we handle."""

    #: Other writers were in the way.
    CONTENTION = auto()
    #: The connection is gone, or the server will not take one just now.
    OUTAGE = auto()
    #: The server is read-only or out of space, or the statement timed out. For a statement of ours
    #: that is temporary. A statement of the app's may be the cause, and then fails on every retry.
    SERVER_REJECTED = auto()
    DUPLICATE = auto()
    MISSING_TABLE = auto()


class Unavailable(sa.exc.OperationalError):
    """One of our own statements has failed, and may succeed if it is tried again."""

    def __init__(self, cause: BaseException) -> None:
        super().__init__(None, None, cause)


class ConnectionLost(Exception):
    """The view's connection was lost together with its held commits, and the view carried on."""

    def __init__(self, message: str = "The database connection was lost during the view.") -> None:
        super().__init__(message)


POSTGRESQL = {
    "40001": Failure.CONTENTION,  # serialization_failure
    "40P01": Failure.CONTENTION,  # deadlock_detected
    "55P03": Failure.CONTENTION,  # lock_not_available
    "08000": Failure.OUTAGE,  # connection_exception
    "08001": Failure.OUTAGE,  # sqlclient_unable_to_establish_sqlconnection
    "08003": Failure.OUTAGE,  # connection_does_not_exist
    "08004": Failure.OUTAGE,  # sqlserver_rejected_establishment_of_sqlconnection
    "08006": Failure.OUTAGE,  # connection_failure
    "08007": Failure.OUTAGE,  # transaction_resolution_unknown
    "25P03": Failure.OUTAGE,  # idle_in_transaction_session_timeout
    "53300": Failure.OUTAGE,  # too_many_connections
    "57P01": Failure.OUTAGE,  # admin_shutdown
    "57P02": Failure.OUTAGE,  # crash_shutdown
    "57P03": Failure.OUTAGE,  # cannot_connect_now
    "57P05": Failure.OUTAGE,  # idle_session_timeout
    "08P01": Failure.SERVER_REJECTED,  # protocol_violation, and all of PgBouncer's own errors
    "25006": Failure.SERVER_REJECTED,  # read_only_sql_transaction
    "25P04": Failure.SERVER_REJECTED,  # transaction_timeout
    "53000": Failure.SERVER_REJECTED,  # insufficient_resources
    "53100": Failure.SERVER_REJECTED,  # disk_full
    "53200": Failure.SERVER_REJECTED,  # out_of_memory
    "57014": Failure.SERVER_REJECTED,  # query_canceled, as by statement_timeout
    "58000": Failure.SERVER_REJECTED,  # system_error, and pgcat's own errors, such as a full pool
    "23505": Failure.DUPLICATE,  # unique_violation
    "42703": Failure.MISSING_TABLE,  # undefined_column
    "42P01": Failure.MISSING_TABLE,  # undefined_table
}

MYSQL = {
    1020: Failure.CONTENTION,  # ER_CHECKREAD
    1205: Failure.CONTENTION,  # ER_LOCK_WAIT_TIMEOUT
    1213: Failure.CONTENTION,  # ER_LOCK_DEADLOCK, and a conflict in Galera
    3101: Failure.CONTENTION,  # ER_TRANSACTION_ROLLBACK_DURING_COMMIT, in Group Replication
    3572: Failure.CONTENTION,  # ER_LOCK_NOWAIT
    1040: Failure.OUTAGE,  # ER_CON_COUNT_ERROR
    1047: Failure.OUTAGE,  # ER_UNKNOWN_COM_ERROR, from a Galera node that is out of service
    1053: Failure.OUTAGE,  # ER_SERVER_SHUTDOWN
    1135: Failure.OUTAGE,  # ER_CANT_CREATE_THREAD
    1180: Failure.OUTAGE,  # ER_ERROR_DURING_COMMIT
    1203: Failure.OUTAGE,  # ER_TOO_MANY_USER_CONNECTIONS
    1226: Failure.OUTAGE,  # ER_USER_LIMIT_REACHED
    1927: Failure.OUTAGE,  # ER_CONNECTION_KILLED
    2002: Failure.OUTAGE,  # CR_CONNECTION_ERROR
    2003: Failure.OUTAGE,  # CR_CONN_HOST_ERROR
    2005: Failure.OUTAGE,  # CR_UNKNOWN_HOST
    2006: Failure.OUTAGE,  # CR_SERVER_GONE_ERROR
    2013: Failure.OUTAGE,  # CR_SERVER_LOST
    2055: Failure.OUTAGE,  # CR_SERVER_LOST_EXTENDED
    3032: Failure.OUTAGE,  # ER_SERVER_OFFLINE_MODE
    1021: Failure.SERVER_REJECTED,  # ER_DISK_FULL
    1114: Failure.SERVER_REJECTED,  # ER_RECORD_FILE_FULL
    1290: Failure.SERVER_REJECTED,  # ER_OPTION_PREVENTS_STATEMENT, such as --read-only
    1317: Failure.SERVER_REJECTED,  # ER_QUERY_INTERRUPTED
    1792: Failure.SERVER_REJECTED,  # ER_CANT_EXECUTE_IN_READ_ONLY_TRANSACTION
    1836: Failure.SERVER_REJECTED,  # ER_READ_ONLY_MODE
    1969: Failure.SERVER_REJECTED,  # ER_STATEMENT_TIMEOUT
    2026: Failure.SERVER_REJECTED,  # CR_SSL_CONNECTION_ERROR, also for a lost TLS connection
    3024: Failure.SERVER_REJECTED,  # ER_QUERY_TIMEOUT
    1062: Failure.DUPLICATE,  # ER_DUP_ENTRY
    1054: Failure.MISSING_TABLE,  # ER_BAD_FIELD_ERROR
    1146: Failure.MISSING_TABLE,  # ER_NO_SUCH_TABLE
}

#: These match the start of an error's name or message, as a missing table has no code of its own.
SQLITE = {
    "SQLITE_BUSY": Failure.CONTENTION,
    "SQLITE_LOCKED": Failure.CONTENTION,
    "SQLITE_IOERR": Failure.OUTAGE,
    "SQLITE_FULL": Failure.SERVER_REJECTED,
    "SQLITE_CONSTRAINT_PRIMARYKEY": Failure.DUPLICATE,
    "SQLITE_CONSTRAINT_UNIQUE": Failure.DUPLICATE,
    "no such column": Failure.MISSING_TABLE,
    "no such table": Failure.MISSING_TABLE,
}


#: A failed connect may have no code. These words show that it is a wrong setting and not an outage.
MISCONFIGURATION = re.compile(
    "authentication failed|no password|pg_hba|not permitted to log in|permission denied"
    "|does not exist|no such database|does not support SSL|SSL is required"
    "|certificate verify failed|certificate file|server certificate for"
)

#: The words with which a server refuses a connection because it has too many.
NO_ROOM = re.compile(
    "too many (connections|clients)|connection slots|max_user_connections|max_client_conn", re.I
)


def first_line(error: BaseException) -> str:
    """Describe an error for the log, without the parameters that SQLAlchemy's text would add."""
    return str(getattr(error, "orig", error)).partition("\n")[0]
