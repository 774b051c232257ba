//! What an approver can read of a pending call's rehearsal: its output and its diff.

use std::fs::File;

use bytes::Bytes;
use futures::{Stream as AsyncStream, StreamExt, stream};

use super::Rehearsals;
use crate::{
    model::*,
    policy::masking::{Masker, OwnNames},
    supervisor::{
        access::{Authorized, rights},
        gate::{
            output::kept_ranges,
            reader::{Piece, stream_file},
        },
    },
};

impl Rehearsals {
    /// Credentials are masked. Of output that is over its limit, a line says how much is left out.
    pub async fn read(
        &self,
        caller: &Authorized<rights::ReadReviewFile>,
        id: &Id,
        part: RehearsalPart,
    ) -> Result<impl AsyncStream<Item = Result<Bytes>> + use<>> {
        let call = self.calls.find_for(caller, id).await?;
        let record = call.current();
        if !caller.sees_rehearsal_of(&record) {
            return Err(Reason::PermissionDenied.because("no principal reads the rehearsal of its own call"));
        }
        let rehearsed =
            call.rehearsals.latest.lock().clone().filter(|it| it.is_shown_in(&record) && !record.is_finished());
        let rehearsed =
            rehearsed.ok_or_else(|| Reason::ReviewChanged.because("the call has no rehearsal that holds"))?;

        let path = rehearsed.path_of(part);
        let output = rehearsed.report.result.as_ref().map(|result| result.output).unwrap_or_default();
        let whole = |written| OutputExtent { written, limit: u64::MAX };
        let (extent, mut masker) = match part {
            RehearsalPart::Stdout => (output[0], Masker::default()),
            RehearsalPart::Stderr => (output[1], Masker::default()),
            RehearsalPart::Diff => {
                (whole(path.metadata().map_or(0, |it| it.len())), Masker::for_review(OwnNames::default()))
            }
        };
        let mut pieces = Vec::new();
        for (skipped, range) in kept_ranges(extent) {
            let gap = (skipped > 0).then(|| Ok(format!("\n[{skipped} bytes are not kept]\n").into()));
            let content = stream_file(
                &self.shared,
                self.calls.account_of(&record),
                File::open(&path).map_err(Error::provider)?,
                range,
            );
            let data =
                content.map(|piece| piece.map(|piece| if let Piece::Data(data) = piece { data } else { Bytes::new() }));
            pieces.push(stream::iter(gap).chain(data));
        }
        let ended = stream::iter(pieces).flatten().map(Some).chain(stream::iter([None]));
        Ok(ended.map(move |data| match data {
            Some(data) => Ok(masker.update(&data?).into()),
            None => Ok(masker.finish().into()),
        }))
    }
}
