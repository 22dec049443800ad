//! A container's output, from its file on shared storage.

use std::{
    fs::File,
    io::{self, ErrorKind, Read, Seek, SeekFrom},
    path::Path,
    sync::Arc,
    time::Duration,
};

use sluice_proto::internal::{LogsRequest, LogsResponse, PodState, container_report::State};
use tokio::{sync::mpsc, time::sleep};
use tonic::Status;

use crate::{
    driver::{Driver, blocking},
    judge::is_final,
};

const CHUNK: u64 = 64 << 10;
const FOLLOW_PAUSE: Duration = Duration::from_millis(200);

pub(crate) async fn send(
    driver: &Arc<Driver>,
    request: LogsRequest,
    to: &mpsc::Sender<Result<LogsResponse, Status>>,
) -> io::Result<()> {
    let path: Arc<Path> = driver
        .store
        .log_path(&request.uid, &request.container)?
        .into();
    let (file, lines) = (Arc::clone(&path), request.tail_lines);
    let (mut offset, length) = blocking(move || extent(&file, lines)).await?;
    // Without `follow`, a container that writes faster than the reader reads must not hold it.
    let available = if request.follow { u64::MAX } else { length };
    let limit = request.limit_bytes.unwrap_or(u64::MAX);
    let end = offset.saturating_add(limit).min(available);
    let mut may_grow = request.follow;
    while offset < end {
        let (file, most) = (Arc::clone(&path), CHUNK.min(end - offset));
        let data = blocking(move || read(&file, offset, most)).await?;
        offset += data.len() as u64;
        if !data.is_empty() {
            if to.send(Ok(LogsResponse { data })).await.is_err() {
                break;
            }
        } else if may_grow {
            // One more read follows the end, for what was written just before it.
            may_grow = is_running(driver, &request).await?;
            if may_grow {
                sleep(FOLLOW_PAUSE).await;
            }
        } else {
            break;
        }
    }
    Ok(())
}

async fn is_running(driver: &Arc<Driver>, request: &LogsRequest) -> io::Result<bool> {
    let (store, uid) = (driver.store.clone(), request.uid.clone());
    let state = blocking(move || store.state(&uid)).await?;
    if state.is_some_and(|state| has_ended(&state, &request.container)) {
        return Ok(false);
    }
    let uid = request.uid.clone();
    Ok(driver.with(move |ledger| ledger.is_live(&uid)).await == Some(true))
}

fn has_ended(pod: &PodState, container: &str) -> bool {
    let containers = pod.init_containers.iter().chain(&pod.containers);
    let mut named = containers.filter(|report| report.name == container);
    is_final(Some(pod)) || named.any(|report| matches!(report.state, Some(State::Terminated(_))))
}

/// Each read opens the file anew, since that is when NFS shows what other nodes wrote.
fn open(path: &Path) -> io::Result<Option<File>> {
    match File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

fn read(path: &Path, offset: u64, most: u64) -> io::Result<Vec<u8>> {
    let mut data = Vec::new();
    if let Some(mut file) = open(path)? {
        file.seek(SeekFrom::Start(offset))?;
        file.take(most).read_to_end(&mut data)?;
    }
    Ok(data)
}

/// Where the last `lines` lines begin, and where the file ends.
fn extent(path: &Path, lines: Option<u64>) -> io::Result<(u64, u64)> {
    let length = open(path)?.map_or(Ok(0), |file| file.metadata().map(|m| m.len()))?;
    let mut wanted = match lines {
        None => return Ok((0, length)),
        Some(0) => return Ok((length, length)),
        Some(lines) => lines,
    };
    // The last byte is part of the last line, even if it is a newline.
    let mut end = length.saturating_sub(1);
    while end > 0 {
        let start = end.saturating_sub(CHUNK);
        let data = read(path, start, end - start)?;
        for (index, _) in data.iter().enumerate().rev().filter(|(_, b)| **b == b'\n') {
            wanted -= 1;
            if wanted == 0 {
                return Ok((start + index as u64 + 1, length));
            }
        }
        end = start;
    }
    Ok((0, length))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tail_counts_lines_across_chunks_with_or_without_a_last_newline() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let long = "x".repeat(100_000);
        for text in [format!("a\n\n{long}\nb"), format!("a\n\n{long}\nb\n")] {
            std::fs::write(&file, &text).unwrap();
            for count in 0..6 {
                let lines: Vec<_> = text.split_inclusive('\n').collect();
                let expected = lines[lines.len().saturating_sub(count)..].concat();
                let (start, _) = extent(file.path(), Some(count as u64)).unwrap();
                assert!(text[start as usize..] == expected, "{count} lines");
            }
        }
    }
}
