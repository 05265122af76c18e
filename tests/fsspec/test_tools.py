"""The real tools, which know ``aiordma://`` by its entry point alone."""

import pytest

from ..support.programs import run

TABLES = """
import dask.dataframe as dd, numpy as np, pandas as pd, pyarrow.parquet as pq, fsspec

table = pd.DataFrame({"n": np.arange(50_000), "part": np.arange(50_000) % 3})
table.to_parquet(f"{url}/one.parquet")
assert pd.read_parquet(f"{url}/one.parquet").equals(table)
assert pd.read_parquet(f"{url}/one.parquet".replace("127.0.0.1", "localhost")).equals(table)
table.to_csv(f"{url}/one.csv", index=False)
assert pd.read_csv(f"{url}/one.csv").equals(table)

table.to_parquet(f"{url}/parts", partition_cols=["part"])
assert sorted(pd.read_parquet(f"{url}/parts").n) == list(table.n)
fs, path = fsspec.url_to_fs(f"{url}/parts")
assert pq.read_table(path, filesystem=fs, filters=[("part", "=", 2)]).num_rows == 16_666
assert dd.read_parquet(f"{url}/parts").n.sum().compute() == table.n.sum()
"""

TENSORS = """
import fsspec, torch, torch.distributed.checkpoint as checkpoint

state = {"large": torch.randn(3 << 20), "small": torch.arange(5)}
with fsspec.open(f"{url}/model.pt", "wb") as file:
    torch.save(state, file)
with fsspec.open(f"{url}/model.pt") as file:
    torch.testing.assert_close(torch.load(file), state, rtol=0, atol=0)

checkpoint.save(state, checkpoint_id=f"{url}/step")
loaded = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
checkpoint.load(loaded, checkpoint_id=f"{url}/step")
torch.testing.assert_close(loaded, state, rtol=0, atol=0)

(fs := fsspec.filesystem("aiordma")).pipe({f"{url}/samples/{n:02}": bytes([n]) for n in range(20)})
loader = torch.utils.data.DataLoader(
    fs.ls(f"{url}/samples", detail=False),
    num_workers=2,
    collate_fn=lambda paths: fs.cat(paths[0]),
    multiprocessing_context="fork",
)
assert b"".join(loader) == bytes(range(20))
"""


@pytest.mark.parametrize("program", [TABLES, TENSORS], ids=["tables", "tensors"])
def test_tools(url, program):
    assert run("-c", f"url = {url!r}\n{program}\nprint('equal')").stdout == "equal\n"
