import os
import shutil
from pathlib import Path

from sandfleet.agent.system import trust


def pem(*names, kind="CERTIFICATE"):
    return "".join(f"-----BEGIN {kind}-----\n{name}\n-----END {kind}-----\n" for name in names)


def test_commands_trust_the_firewalls_authority_and_the_images_own(tmp_path, monkeypatch):
    files = {"authority.pem": pem("ours"), "bundle.pem": pem("ours", "public"), "system": pem("pub\r\nlic")}
    for name, text in (files | {"own": pem("company") + pem("secret", kind="PRIVATE KEY")}).items():
        (tmp_path / name).write_text(text)
    os.mkfifo(tmp_path / "fifo")
    monkeypatch.setattr(trust, "SYSTEM_BUNDLES", ("/missing", str(tmp_path / "system")))
    (tmp_path / "link").symlink_to(tmp_path)
    unusable_folders = [tmp_path / "own" / "merged", tmp_path / "link"]
    trusting = trust.Trust(str(tmp_path), [*unusable_folders, tmp_path / "merged"])

    def trusted(name, **environment):
        return Path(trusting.variables(environment)[name]).read_text()

    assert trusting.variables({}) == trusting.defaults
    assert trusted("NODE_EXTRA_CA_CERTS", NODE_EXTRA_CA_CERTS=str(tmp_path / "own")) == pem("company", "ours")
    for unusable in ("/missing", str(tmp_path / "fifo"), str(tmp_path), "own"):
        assert trusting.variables({"PIP_CERT": unusable})["PIP_CERT"] == unusable

    (tmp_path / "system").write_text(pem("public", "added"))
    assert (
        trusted("SSL_CERT_FILE") == trusted("PIP_CERT", **trusting.defaults) == pem("ours", "public", "added")
    )
    (tmp_path / "bundle.pem").write_text(pem("renewed", "public"))
    assert trusted("SSL_CERT_FILE") == pem("renewed", "public", "added")

    shutil.rmtree(tmp_path / "merged")
    trusting.write_again()
    assert (tmp_path / "merged" / "system.pem").read_text() == pem("renewed", "public", "added")

    read_only = trust.Trust(str(tmp_path), unusable_folders)
    assert read_only.variables({}) == read_only.defaults
