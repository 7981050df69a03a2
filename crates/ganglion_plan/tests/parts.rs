//! A split pack and the flash queue agree on where bytes lie, and on the slots that they need.

use std::{fs, io::Write, path::Path};

use ganglion_flash::{ALIGN, Arena, Flash, Options, Read, slot_bytes};
use ganglion_model::{Conversion, Pack, Quant, Source, checksum};

#[test]
fn every_extent_of_a_split_pack_is_read_into_the_slot_that_is_planned_for_it() {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let model = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../assets/tiny-granite");
    let conversion = Conversion { quant: Some(Quant::F16), ..Conversion::default() };
    let whole = Source::open(model).unwrap().convert(folder.path().join("whole"), conversion);
    let paths = whole.unwrap().split(folder.path().join("split"), 24 << 10).unwrap();

    let embed = |(index, path)| {
        let (offset, bytes) = (index * 1364, fs::read(path).unwrap());
        let mut file = tempfile::tempfile_in(&folder).unwrap();
        file.write_all(&[&vec![7; offset][..], &bytes].concat()).unwrap();
        (file, offset as u64, bytes.len() as u64)
    };
    let embedded =
        Pack::from_parts(paths.iter().enumerate().map(embed), ganglion_model::ParseLimit::NONE)
            .unwrap();
    for (pack, margin) in [(Pack::open(&paths[0]).unwrap(), 0), (embedded, ALIGN)] {
        assert_eq!(pack.is_skewed(), margin > 0);
        let mut flash = Flash::open_windows(pack.windows(), Options::default()).unwrap();
        let arena = Arena::default();
        for (extent, sum) in pack.manifest().layout.extents() {
            let (offset, len) = (extent.offset, extent.len as usize);
            let slot = arena.slot(slot_bytes(len + margin)).unwrap();
            flash.submit(Read { id: 0, offset, len, slot }).unwrap();
            assert_eq!(checksum(flash.wait().unwrap().slot.bytes()), sum, "{extent:?}");
        }
    }
}
