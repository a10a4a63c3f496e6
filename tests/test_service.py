"""One suite for every implementation of `Service`: the store itself, HTTP and gRPC."""

import contextlib

import msgspec
import numpy as np
import pytest

import tensorhold
from tensorhold.buffers.host import HostBuffer
from tensorhold.frameworks.live import live_source
from tensorhold.model.boxes import Box
from tensorhold.model.checksums import seal
from tensorhold.model.manifest import Layout, Manifest, PackIndex, PackUse, to_column
from tensorhold.model.source import Want
from tensorhold.model.streams import fill
from tensorhold.model.tensors import TensorSpec
from tensorhold.model.versions import Draft, Ref
from tensorhold.transfer.download import StoredSource
from tensorhold.transfer.restore import LoadOptions, restore
from tensorhold.transfer.upload import upload
from tensorhold.transports.choice import transport_for
from tensorhold_server.settings import Settings
from tensorhold_server.store import open_store
from tests.checks import assert_same, random_array

replace = msgspec.structs.replace
DATA = bytes(range(24))
LAYOUT = Layout(24, to_column([0, 12]), to_column([12, 12]))


@pytest.fixture(scope="module", params=["store", "http", "grpc"])
def service(request, server, tmp_path_factory):
    if request.param == "store":
        with open_store(Settings(tmp_path_factory.mktemp("store"))) as store:
            yield store
    else:
        endpoint, transport = transport_for(server.urls[request.param], server.token, None)
        with contextlib.closing(endpoint):
            yield transport(30)


def staged(service, name):
    """An upload with one pack, and the manifest of a 4x6 tensor whose records are its two column halves."""
    opened = service.begin(Draft(name))
    receipt = service.put_pack(opened, LAYOUT, [DATA])
    boxes = to_column([0, 0, 4, 3, 0, 3, 4, 3])
    use = PackUse(
        PackIndex(receipt.pack_id, LAYOUT, receipt.digests), to_column([0, 1]), to_column([0, 0]), boxes
    )
    return opened, Manifest.without_packs(0, [TensorSpec("uint8", (4, 6))], {}).with_packs([use])


def stored(service, name):
    return StoredSource(service, service.open(Ref(name), False))


def test_boxes_of_any_tiling_make_the_tensor(service, name):
    opened, manifest = staged(service, name)
    service.finish(opened, seal(manifest))
    expected = np.hstack(np.frombuffer(DATA, "uint8").reshape(2, 4, 3))
    assert_same(restore(stored(service, name), LoadOptions()), expected)
    assert b"".join(stored(service, name).chunks(0)) == expected.tobytes()


def test_any_box_can_be_read_across_blocks_and_packs(service, name):
    array = random_array("int32", (5000, 40, 100))
    upload(live_source(array), service, Draft(name), 2)
    boxes = [Box((4000, 0, 0), (900, 40, 100)), Box((7, 5, 9), (4990, 2, 3)), Box((4999, 39, 99), (1, 1, 1))]
    targets = [np.zeros(box.shape, "int32") for box in boxes]
    wants = [
        Want(0, box, HostBuffer(target.data.cast("B"))) for box, target in zip(boxes, targets, strict=True)
    ]
    stored(service, name).read(wants)
    assert_same(targets, [array[box.index] for box in boxes])
    assert b"".join(live_source(array).chunks(0, boxes[1])) == targets[1].tobytes()


def test_nothing_is_visible_before_the_commit_and_a_repeat_makes_no_second(service, name):
    opened, manifest = staged(service, name)
    with pytest.raises(tensorhold.NotFoundError):
        service.open(Ref(name), False)
    first = service.finish(opened, seal(manifest))
    assert service.finish(opened, seal(manifest)) == first
    service.abort(opened)
    assert service.versions(name, 0, 10).versions == [first]
    assert restore(stored(service, name), LoadOptions()).shape == (4, 6)


def test_a_repeat_after_deletion_revives_nothing(service, name):
    draft, source = Draft(name), live_source(np.ones(2))
    first = upload(source, service, draft, 1)
    service.delete(Ref(name), True)
    assert upload(source, service, draft, 1) == first
    assert service.names(name, "", 10).names == []
    with pytest.raises(tensorhold.ConflictError, match="another name"):
        upload(source, service, Draft(f"{name}/other", id=draft.id), 1)


def test_an_aborted_upload_takes_nothing_more(service, name):
    opened, manifest = staged(service, name)
    service.abort(opened)
    for call in (
        lambda: service.put_pack(opened, LAYOUT, [DATA]),
        lambda: service.finish(opened, seal(manifest)),
    ):
        with pytest.raises(tensorhold.ConflictError, match="no longer open"):
            call()


def with_use(**changes):
    return lambda manifest: manifest.with_packs([replace(manifest.packs[0], **changes)])


def with_index(**changes):
    return lambda manifest: with_use(index=replace(manifest.packs[0].index, **changes))(manifest)


def with_tree(tree):
    return lambda manifest: replace(manifest, tree_document=msgspec.msgpack.encode(tree))


LIES = {
    "no such record": (with_use(record_column=to_column([0, 2])), "outside its pack"),
    "negative record": (with_use(record_column=to_column([0, -1])), "outside its pack"),
    "no such tensor": (with_use(tensor_column=to_column([0, 1])), "belongs to no tensor"),
    "overlap": (with_use(box_column=to_column([0, 0, 4, 3, 0, 2, 4, 3])), "gap or overlap"),
    "box outside": (with_use(box_column=to_column([0, 0, 4, 3, 0, 4, 4, 3])), "outside its tensor"),
    "box too small": (with_use(box_column=to_column([0, 0, 4, 3, 0, 3, 4, 2])), "differ in size"),
    "no boxes": (with_use(box_column=b""), "differs from the size of its record"),
    "no packs": (lambda manifest: manifest.with_packs([]), "gap or overlap"),
    "past the end": (
        with_index(layout=Layout(24, to_column([0, 16]), LAYOUT.size_column)),
        "outside its pack",
    ),
    "longer pack": (
        with_index(layout=Layout(28, to_column([0, 16]), LAYOUT.size_column)),
        "did not arrive as",
    ),
    "other checksums": (with_index(digests=bytes(32)), "did not arrive as"),
    "a path": (with_index(id="../catalog.db"), "not one of this upload's"),
    "unknown tensor": (with_tree(["list", [0, 1], None]), "malformed"),
    "unused tensor": (with_tree(None), "not in the tree"),
    "key twice": (with_tree(["dict", ["a", "a"], [0, 0], None]), "one key twice"),
    "tensor as a key": (with_tree(["dict", [0], [0], None]), "malformed"),
    "huge set": (
        with_tree(["set", ["range", ["tuple", [["int", n] for n in (0, 2**60, 1)], None]]]),
        "malformed",
    ),
    "unknown tag": (with_tree(["eval", "1"]), "malformed"),
}


@pytest.mark.parametrize("lie", LIES)
def test_a_manifest_that_lies_is_refused_and_the_true_one_still_commits(service, name, lie):
    falsify, cause = LIES[lie]
    opened, manifest = staged(service, name)
    with pytest.raises(tensorhold.InvalidDataError, match=cause):
        service.finish(opened, seal(falsify(manifest)))
    assert service.finish(opened, seal(manifest)).version == 1


def test_a_manifest_cannot_point_into_another_names_packs(service, name):
    theirs, manifest = staged(service, f"{name}/theirs")
    version = service.finish(theirs, seal(manifest))
    with pytest.raises(tensorhold.InvalidDataError, match="not one of this upload's"):
        service.finish(service.begin(Draft(name)), seal(manifest))
    assert not service.offer(service.begin(Draft(name)), manifest.packs[0].index.record_digests()).packs
    mine = upload(live_source(np.ones(1)), service, Draft(name), 1)
    with pytest.raises(tensorhold.NotFoundError), service.read(mine.id, manifest.packs[0].index.id, [(0, 1)]):
        pass
    with service.read(version.id, manifest.packs[0].index.id, [(20, 24), (1, 3)]) as reader:
        assert fill(reader, found := memoryview(bytearray(9))) == 6
    assert found[:6] == DATA[20:] + DATA[1:3]


def test_values_that_differ_by_rank_are_kept_and_a_lone_reader_gets_the_first(service, name):
    opened, manifest = staged(service, name)
    by_rank = {"~": [msgspec.msgpack.encode(0)]}
    service.finish(opened, seal(replace(with_tree("rank 0")(manifest), world_size=2, rank_values=by_rank)))
    assert stored(service, name).manifest.rank_values == by_rank
    assert restore(stored(service, name), LoadOptions()) == "rank 0"


def test_a_small_save_is_checked_against_the_writers_checksums(service, name):
    _, manifest = staged(service, name)
    for pack, error in [
        (DATA[:-1], "shorter"),
        (DATA + b"x", "longer"),
        (DATA[::-1], "changed"),
        (b"", "just the"),
    ]:
        with pytest.raises(tensorhold.Error, match=error):
            service.put_small(Draft(name), seal(manifest), pack)
    with pytest.raises(tensorhold.InvalidDataError, match="checksum"):
        service.put_small(Draft(name), seal(manifest)[:-1], DATA)
    assert service.names(name, "", 10).names == []


@pytest.mark.parametrize(
    "layout",
    [
        Layout(2**40, to_column([0]), to_column([2**40])),
        Layout(24, to_column([0, 4]), to_column([8, 20])),
        Layout(24, b"1", b""),
    ],
)
def test_an_impossible_layout_is_refused(service, name, layout):
    with pytest.raises(tensorhold.InvalidDataError):
        service.put_pack(service.begin(Draft(name)), layout, [] if layout.size > 24 else [DATA])
