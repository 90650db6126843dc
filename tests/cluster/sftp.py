"""An SFTP server on loopback, which shows one folder as its root."""

import asyncio
import subprocess
import sys
from contextlib import contextmanager

import asyncssh

USER, PASSWORD = "tester", "hush-4Rt9-never-shown"


@contextmanager
def sftp_server(folder):
    """Yields its URL and storage options."""
    with subprocess.Popen([sys.executable, __file__, folder], stdout=subprocess.PIPE, text=True) as server:
        try:
            url = f"sftp://{USER}@127.0.0.1:{int(server.stdout.readline())}"
            yield url, {"password": PASSWORD, "allow_agent": False, "look_for_keys": False}
        finally:
            server.kill()


class _Door(asyncssh.SSHServer):
    def password_auth_supported(self):
        return True

    def validate_password(self, username, password):
        return (username, password) == (USER, PASSWORD)


async def _serve(folder):
    server = await asyncssh.listen(
        "127.0.0.1",
        0,
        server_factory=_Door,
        server_host_keys=[asyncssh.generate_private_key("ssh-ed25519")],
        sftp_factory=lambda channel: asyncssh.SFTPServer(channel, chroot=folder),
        gss_host=None,
    )
    print(server.get_port(), flush=True)
    await server.wait_closed()


if __name__ == "__main__":
    asyncio.run(_serve(sys.argv[1]))
