"""Token, password and prompt files, with the comments and line ends that people give them."""

import pytest

import kvstore
from kvstore.client.admin_client import AdminClient
from kvstore.core.text import read_password
from kvstore.tools.plan.trace import read_trace
from support.blocks import save, tokens
from support.servers import run_cli


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"], ids=repr)
def test_a_comment_in_a_token_file_is_no_token(start_service, scratch, end):
    file = scratch / "admin"
    lines = ["# admin tokens", "  #retired", "", "new#1  # since May", "old", "# page\x0cbreak"]
    file.write_bytes(end.join(lines).encode())
    service = start_service(also=["127.0.0.1:0"], admin_token_file=file)

    def admitted(token):
        with AdminClient(service.tcp, token=token) as client:
            try:
                return bool(client.status())
            except kvstore.AccessError:
                return False

    tried = ["# admin tokens", "#retired", "retired", "break", "new", "new#1", "old"]
    assert list(filter(admitted, tried)) == ["new#1", "old"]
    assert run_cli("status", "--service", service.tcp, "--token-file", file).returncode == 0


def test_a_token_file_of_comments_alone_is_refused(scratch):
    (scratch / "admin").write_text("# to do\n")
    listen = f"unix://{scratch}/kv.sock"
    done = run_cli("serve", "--listen", listen, "--admin-token-file", scratch / "admin")
    assert (done.returncode != 0, "only comments" in done.stderr) == (True, True)


@pytest.mark.parametrize(
    ("text", "password"),
    [
        ("#1 secret # all of it\r\n", "#1 secret # all of it"),
        ("# For the cache\r\n\r\nse # cret\r\n# since May\r\n", "se # cret"),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_only_lines_beside_a_password_are_comments(tmp_path, text, password, encoding):
    (tmp_path / "password").write_bytes(text.encode(encoding))
    assert read_password(tmp_path / "password") == password


def test_files_of_token_ids_and_traces_may_have_comments(open_store, start_service, scratch):
    service = start_service()
    store = open_store(service)
    save(store, store.keys(tokens(2)))
    (scratch / "ids").write_text(f"# 2 blocks\n{tokens(2)[:20]}  # 20 so far\n{tokens(2)[20:]}")
    assert service.json("lookup", "--tokens-file", scratch / "ids")["num_blocks"] == 2
    (scratch / "trace").write_text('# From May\n// to June\n{"hash_ids": [1, 2, "#3"]}\n')
    assert read_trace(str(scratch / "trace")).distinct_blocks == 3
