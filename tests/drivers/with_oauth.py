"""Logs in with libpq's own OAUTHBEARER. Takes a connection string and a token, and prints what happened."""

import ctypes
import sys

libpq = ctypes.CDLL(f"{sys.prefix}/lib/libpq.so.5")
conninfo, token = (argument.encode() for argument in sys.argv[1:])
BEARER_TOKEN = 1


class BearerRequest(ctypes.Structure):
    _fields_ = [
        ("openid_configuration", ctypes.c_char_p),
        ("scope", ctypes.c_char_p),
        ("poll", ctypes.c_void_p),
        ("cleanup", ctypes.c_void_p),
        ("token", ctypes.c_char_p),
    ]


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.POINTER(BearerRequest))
def supply_token(kind, _connection, request):
    if kind != BEARER_TOKEN:
        return 0
    print(request.contents.openid_configuration.decode(), request.contents.scope.decode())
    request.contents.token = token
    return 1


libpq.PQconnectdb.restype = libpq.PQexec.restype = ctypes.c_void_p
libpq.PQerrorMessage.restype = libpq.PQgetvalue.restype = ctypes.c_char_p
libpq.PQsetAuthDataHook(supply_token)
connection = ctypes.c_void_p(libpq.PQconnectdb(conninfo))
if libpq.PQstatus(connection) == 0:
    print(libpq.PQgetvalue(ctypes.c_void_p(libpq.PQexec(connection, b"SELECT current_database()")), 0, 0).decode())
else:
    print(libpq.PQerrorMessage(connection).decode())
