"""Join and leave a federation."""

import shutil
import ssl
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from urllib.request import getproxies, proxy_bypass

import httpx
from pydantic import ValidationError

from wardround_client import keys
from wardround_client.config import SiteConfig, SiteDirectory, make_config
from wardround_client.data.listing import validate_data
from wardround_client.readers.case import Listing
from wardround_client.readers.file_index import FileIndex
from wardround_common.errors import ConfigError, TransportError, WardroundError
from wardround_common.io.atomic_write import write_file
from wardround_common.io.locks import is_empty_directory, lock_directory
from wardround_common.io.toml_io import read_record
from wardround_common.protocol import enrolment
from wardround_common.protocol.enrolment import EnrolmentReply, EnrolmentRequest, Invitation

_X509_NOT_YET_VALID, _X509_EXPIRED, _X509_WRONG_HOST, _X509_WRONG_ADDRESS = 9, 10, 62, 64


class CoordinatorConnectionError(TransportError):
    """A request to the coordinator failed. `part` is "address", "proxy" or "certificate"."""

    def __init__(self, part: str, message: str) -> None:
        super().__init__(message)
        self.part = part


@dataclass(frozen=True)
class EnrolmentResponse:
    reply: EnrolmentReply
    certificate_expires: datetime


def get_address(config: SiteConfig) -> str:
    if config.address is None:
        raise ConfigError(
            "`address` is not set in site.toml. Set it to the coordinator's HOST:PORT."
        )
    return config.address


def get_proxy(config: SiteConfig) -> str | None:
    """Return `config.proxy`, or else what HTTPS_PROXY and NO_PROXY specify."""
    if config.proxy or proxy_bypass(get_address(config)):
        return config.proxy
    proxy = getproxies().get("https")
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


def send_enrolment_request(
    directory: SiteDirectory, config: SiteConfig, request: EnrolmentRequest
) -> EnrolmentResponse:
    address, proxy = get_address(config), get_proxy(config)
    try:
        ssl_context = ssl.create_default_context(cafile=directory.authority)
        with (
            httpx.Client(verify=ssl_context, proxy=proxy, trust_env=False, timeout=15) as client,
            client.stream(
                "POST", f"https://{address}{enrolment.PATH}", content=request.model_dump_json()
            ) as response,
        ):
            tls = response.extensions["network_stream"].get_extra_info("ssl_object")
            expires = ssl.cert_time_to_seconds(tls.getpeercert()["notAfter"])
            reply = EnrolmentReply.model_validate_json(response.raise_for_status().read())
    except (httpx.HTTPError, ssl.SSLError, ValidationError) as error:
        raise _diagnose_error(error, address, through_proxy=bool(proxy)) from error
    return EnrolmentResponse(reply, datetime.fromtimestamp(expires, UTC))


def join_federation(
    invitation_file: Path,
    directory: SiteDirectory,
    data: Path,
    on_listing: Callable[[Listing], None] = lambda _: None,
    **settings: object,
) -> SiteConfig:
    """Validate the data, then create the site's key and enrol it, which spends the invitation.

    Args:
        invitation_file: The file that the coordinator issued.
        directory: A new or empty directory, or this site's own when it joins again.
        data: The images, or their label sheet.
        on_listing: Called with the validated data, before the coordinator is contacted.
        settings: Further keys of site.toml.

    Raises:
        ConfigError: A setting, the directory or the invitation cannot be used.
        DataError: The data cannot be read.
        TransportError: The coordinator cannot be reached.
    """
    invitation = read_record(Invitation, invitation_file, "invitation")
    values = {"name": invitation.site, "address": invitation.address, **settings}
    config = make_config({**values, "data": data.absolute()})
    directory.check_separate_from(config.data)
    config = _merge_with_existing(directory, config, invitation)
    # A service manager starts the site without this shell's HTTPS_PROXY.
    config = make_config({**dict(config), "proxy": get_proxy(config)})
    on_listing(validate_data(config, file_index := FileIndex(directory.file_index)))
    directory.create()
    with lock_directory(directory.root):
        # The key outlives a failed attempt, in case only the coordinator's reply was lost.
        keys.ensure_key(pending_key := _get_pending_key_path(directory))
        file_index.save()
        write_file(directory.authority, invitation.authority.encode())
        public_key = keys.read_public_key(pending_key)
        request = EnrolmentRequest(action="join", public_key=public_key, proof=invitation.token)
        status = send_enrolment_request(directory, config, request).reply.standing
        if status != "enrolled":
            cause = "has expired" if status == "expired" else "was already used or replaced"
            raise ConfigError(
                f"The invitation {invitation_file} {cause}. Ask the coordinator for a new one."
            )
        directory.write_config(config)
        pending_key.replace(directory.key)
    return config


def _merge_with_existing(
    directory: SiteDirectory, config: SiteConfig, invitation: Invitation
) -> SiteConfig:
    """Joining again after a revocation keeps the site's other settings, records and logs."""
    if directory.config.exists():
        existing = directory.read_config()
        if existing.name != config.name or directory.authority.read_text() != invitation.authority:
            raise ConfigError(f"{directory.root} belongs to another site. Choose a new directory.")
        return existing.model_copy(update={k: getattr(config, k) for k in config.model_fields_set})
    if not is_empty_directory(directory.root) and not _get_pending_key_path(directory).exists():
        raise ConfigError(f"{directory.root} is occupied. Choose a new or empty directory.")
    return config


def leave_federation(directory: SiteDirectory) -> bool:
    """Delete the site directory, and return whether the coordinator could be notified."""
    config = directory.read_config()
    directory.check_separate_from(config.data)
    with lock_directory(directory.root):
        is_notified = _notify_leaving(directory, config)
        for path in directory.root.iterdir():
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink()
    # A mount point cannot be removed, and remains empty.
    shutil.rmtree(directory.root, ignore_errors=True)
    return is_notified


def _notify_leaving(directory: SiteDirectory, config: SiteConfig) -> bool:
    try:
        public_key = keys.read_public_key(directory.key)
        proof = keys.sign_message(directory.key, enrolment.LEAVE_MESSAGE)
        request = EnrolmentRequest(action="leave", public_key=public_key, proof=proof)
        send_enrolment_request(directory, config, request)
    except (WardroundError, OSError):
        return False
    return True


def _get_pending_key_path(directory: SiteDirectory) -> Path:
    return directory.key.with_suffix(".pending")


def _diagnose_error(
    error: Exception, address: str, *, through_proxy: bool
) -> CoordinatorConnectionError:
    cause: BaseException | None = error
    while cause and not isinstance(cause, ssl.SSLError):
        cause = cause.__cause__ or cause.__context__
    code = getattr(cause, "verify_code", None)
    if code in (_X509_WRONG_HOST, _X509_WRONG_ADDRESS):
        problem = f"The coordinator's certificate is for another name than {address}."
        fix = "Use the invitation's address, or have it run: wardround coordinator renew --address"
        return CoordinatorConnectionError("certificate", f"{problem} {fix}")
    if code in (_X509_NOT_YET_VALID, _X509_EXPIRED):
        problem = (
            "The coordinator's certificate is expired or not yet valid by this machine's clock."
        )
        fix = "Check the clock, then have the coordinator run: wardround coordinator renew"
        return CoordinatorConnectionError("certificate", f"{problem} {fix}")
    if code or isinstance(error, ssl.SSLError):
        problem = f"The server at {address} was not certified by the invitation's authority."
        fix = "Check the address, and exempt it from TLS inspection on this network."
        return CoordinatorConnectionError("certificate", f"{problem} {fix}")
    if isinstance(error, httpx.ProxyError):
        fix = "Allow CONNECT to it, and check the proxy's login and that the coordinator runs."
        return CoordinatorConnectionError(
            "proxy", f"The proxy refused to connect to {address} ({error}). {fix}"
        )
    if isinstance(error, httpx.HTTPStatusError | ValidationError):
        fix = "Try again in a minute, then compare the two sides' versions of wardround."
        return CoordinatorConnectionError(
            "address", f"{address} did not reply as a coordinator does. {fix}"
        )
    if through_proxy:
        fix = "Check `proxy` in site.toml, or HTTPS_PROXY."
        return CoordinatorConnectionError(
            "proxy", f"Cannot connect through the proxy ({error}). {fix}"
        )
    fix = (
        "Check that `wardround coordinator start` is running there, that the name resolves and "
        "that the firewall allows connections to that port, or set a proxy."
    )
    return CoordinatorConnectionError("address", f"Cannot reach {address} ({error}). {fix}")
