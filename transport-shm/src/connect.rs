//! Proving that two workers share a kernel, by connecting them through a Unix socket.
//!
//! An abstract socket leaves nothing behind, but belongs to one network namespace. Containers that
//! share only `/dev/shm` use a socket file there, which exists for one round trip.

use std::{
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    time::Duration,
};

use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use transport_core::{Code, Error, Result, random, transport::Pairing};

use crate::{broken, socket};

const FOLDER: &str = "/dev/shm";
const PREFIX: &str = "tensorlane-";
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// A socket file this old is from a process that was killed in the middle of a handshake.
const STALE: Duration = Duration::from_secs(120);

/// A name for the socket, the dialler's proof and the listener's proof.
type Tokens = [[u8; 16]; 3];

/// A connected socket, on which each side has shown a token from the handshake.
pub(crate) async fn connect(pairing: &mut Pairing<'_>) -> Result<OwnedFd> {
    let unreachable = |why: &str| Error::new(Code::FailedPrecondition, why);
    // Only a short cut: equal ids prove nothing.
    let ours = std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let theirs = pairing.exchange(&ours).await?;
    if ours != theirs && !ours.is_empty() && !theirs.is_empty() {
        return Err(unreachable("the peer is on another host"));
    }
    for in_file in [false, true] {
        let connected = match pairing.is_dialer() {
            true => dial(pairing, in_file).await?,
            false => accept(pairing, in_file).await?,
        };
        if let Some(socket) = connected {
            return Ok(socket);
        }
    }
    let error = unreachable(
        "the two workers share neither a network namespace nor a /dev/shm that both may use",
    );
    Err(error.with_remedy("run them as one user, and their containers with --ipc=host"))
}

fn name(tokens: &Tokens) -> String {
    format!("{PREFIX}{:032x}", u128::from_le_bytes(tokens[0]))
}

fn address(tokens: &Tokens, in_file: bool) -> rustix::io::Result<SocketAddrUnix> {
    match in_file {
        true => SocketAddrUnix::new(Path::new(FOLDER).join(name(tokens))),
        false => SocketAddrUnix::new_abstract_name(name(tokens).as_bytes()),
    }
}

fn new_socket() -> rustix::io::Result<OwnedFd> {
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)
}

fn shows(socket: &OwnedFd, proof: &[u8; 16]) -> bool {
    let mut shown = [0; 16];
    socket::recv(socket, &mut shown).is_ok() && shown == *proof
}

// Each `exchange` below also says "I have done my part", so no socket call ever has to wait.

async fn accept(pairing: &mut Pairing<'_>, in_file: bool) -> Result<Option<OwnedFd>> {
    let tokens: Tokens = [random()?, random()?, random()?];
    let file = in_file.then(|| SocketFile::new(Path::new(FOLDER), &name(&tokens)));
    let listener = new_socket().and_then(|listener| {
        net::bind(&listener, &address(&tokens, in_file)?)?;
        net::listen(&listener, 16).map(|()| listener)
    });
    pairing.exchange(tokens.as_flattened()).await?;
    pairing.exchange(&[]).await?;
    drop(file);
    let callers = std::iter::from_fn(|| net::accept_with(listener.as_ref().ok()?, FLAGS).ok());
    let socket = callers.take(64).find(|caller| shows(caller, &tokens[1]));
    socket.iter().try_for_each(|socket| socket::send(socket, &tokens[2], &[])).map_err(broken)?;
    pairing.exchange(&[]).await.map(|_| socket)
}

async fn dial(pairing: &mut Pairing<'_>, in_file: bool) -> Result<Option<OwnedFd>> {
    let tokens = pairing.exchange(&[]).await?;
    let tokens = Tokens::try_from(tokens.as_chunks().0).map_err(Error::protocol)?;
    let socket = new_socket().ok().filter(|socket| {
        address(&tokens, in_file).and_then(|address| net::connect(socket, &address)).is_ok()
            && socket::send(socket, &tokens[1], &[]).is_ok()
    });
    pairing.exchange(&[]).await?;
    pairing.exchange(&[]).await?;
    Ok(socket.filter(|socket| shows(socket, &tokens[2])))
}

/// The path of a socket file, which is removed on drop.
struct SocketFile(PathBuf);

impl SocketFile {
    /// Also removes the stale ones from `folder`.
    fn new(folder: &Path, name: &str) -> Self {
        use std::os::unix::fs::FileTypeExt;
        for entry in std::fs::read_dir(folder).into_iter().flatten().flatten() {
            if entry
                .file_name()
                .to_str()
                .is_some_and(|it| it.starts_with(PREFIX) && it.len() == name.len())
                && let Ok(metadata) = entry.metadata()
                && metadata.file_type().is_socket()
                && metadata.modified().is_ok_and(|made| made.elapsed().is_ok_and(|age| age > STALE))
            {
                drop(Self(entry.path()));
            }
        }
        Self(folder.join(name))
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.0);
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::net::UnixListener, time::UNIX_EPOCH};

    use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, utimensat};

    use super::*;

    #[test]
    fn only_our_own_socket_files_are_removed_and_only_after_two_minutes() {
        let folder = tempfile::tempdir().unwrap();
        let ours = |number| name(&[[number; 16]; 3]);
        let files = [
            // The name, whether it is a socket, its age in seconds, and whether it stays.
            (ours(1), true, 121, false),
            (ours(2), true, 60, true),
            (ours(3), false, 121, true),
            (ours(4) + "-more", true, 121, true),
            (ours(5).replace("lane", "pipe"), true, 121, true),
        ];
        for (name, is_socket, age, _) in &files {
            let path = folder.path().join(name);
            match is_socket {
                true => drop(UnixListener::bind(&path).unwrap()),
                false => fs::write(&path, "").unwrap(),
            }
            let made = UNIX_EPOCH.elapsed().unwrap() - Duration::from_secs(*age);
            let made = Timespec::try_from(made).unwrap();
            let times = Timestamps { last_access: made, last_modification: made };
            utimensat(CWD, &path, &times, AtFlags::empty()).unwrap();
        }
        let _new = SocketFile::new(folder.path(), &ours(6));
        for (name, _, _, stays) in files {
            assert_eq!(folder.path().join(&name).exists(), stays, "{name}");
        }
    }
}
