"""The owners that the proxy derives from credentials, and finding them again for an operator.

Neither a credential nor a user name is stored. A session has salted hashes of both as host keys.
"""

import hashlib
import hmac
from collections.abc import Sequence

from ctxladder.archive.base import Archive, SessionFilter

USER_KEY, CREDENTIAL_KEY = "user", "credential"  # kinds of host keys
SINGLE_USER_ACCOUNT = "single-user"


def hash_account(account: Sequence[str] | str, user_name: str = "") -> bytes:
    """Return a fast hash, not to be stored, of a list of credentials or `SINGLE_USER_ACCOUNT`.

    The names of stored sessions derive from it, so it must not change.
    """
    return hashlib.sha256(repr((account, user_name) if user_name else account).encode()).digest()


def derive_owner_seed(archive: Archive, account_hash: bytes) -> bytes:
    """Return a slow hash, salted for this archive, that is safe to store."""
    return hashlib.scrypt(account_hash, salt=archive.load_secret(), n=2**13, r=8, p=1, dklen=32)


def format_owner_name(hash_seed: bytes) -> str:
    return f"@{hash_seed[:8].hex()}"


def derive_owner_name(archive: Archive, account_hash: bytes) -> str:
    return format_owner_name(derive_owner_seed(archive, account_hash))


def hash_user_name(archive: Archive, user_name: str) -> str:
    return hmac.digest(archive.load_secret(), f"user:{user_name!a}".encode(), "sha256")[:16].hex()


def create_owner_keys(
    archive: Archive, account_hash: bytes, user_name: str
) -> list[tuple[str, str]]:
    """Return the host keys of a user's sessions. `account_hash` does not cover the user."""
    return [
        (USER_KEY, hash_user_name(archive, user_name)),
        (CREDENTIAL_KEY, derive_owner_name(archive, account_hash)),
    ]


def find_owners_by_name(archive: Archive, name: str) -> list[str]:
    """Return the owner `name` if it exists, and those whose user name is `name`."""
    sessions = archive.find_sessions(SessionFilter(owners=[name]))
    sessions += archive.find_sessions_by_host_key(USER_KEY, hash_user_name(archive, name))
    return sorted({session.owner for session in sessions if session.owner})


def find_owners_by_credentials(archive: Archive, credentials: Sequence[str]) -> list[str]:
    """Return the owner of requests with `credentials`, and the users that divide it."""
    name = derive_owner_name(archive, hash_account(sorted(set(credentials))))
    sessions = archive.find_sessions(SessionFilter(owners=[name]))
    sessions += archive.find_sessions_by_host_key(CREDENTIAL_KEY, name)
    return sorted({session.owner for session in sessions if session.owner})
