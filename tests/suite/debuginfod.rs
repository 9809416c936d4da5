//! The debuginfod client, against servers that the tests start on loopback.

use crate::debug_info::{BUILD_ID, EVERY_LINE, has_source, story};
use crate::listing::refusal;
use crate::require;
use crate::support::*;
use std::io::{Read, Write};
use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

fn list_through(scratch: &Scratch, urls: &str, point: &str) -> Ran {
    let environment = [
        ("DEBUGINFOD_URLS", urls),
        ("DEBUGINFOD_CACHE_PATH", "cache"),
        ("DEBUGINFOD_TIMEOUT", "1"),
    ];
    run(scratch.command(STEPDIFF, &["-l", point]).envs(environment))
}

/// A server on loopback that answers each request as `reply` says, or never. Returns its URL and
/// its count of requests.
fn mock(reply: impl Fn(&str) -> Option<Vec<u8>> + Send + 'static) -> (String, Arc<AtomicUsize>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (url, requests) = (
        format!("http://{}", listener.local_addr().unwrap()),
        Arc::new(AtomicUsize::new(0)),
    );
    let counter = requests.clone();
    std::thread::spawn(move || {
        let mut held = Vec::new();
        for mut stream in listener.incoming().flatten() {
            counter.fetch_add(1, Ordering::SeqCst);
            let mut request = [0; 4096];
            let len = stream.read(&mut request).unwrap_or(0);
            if let Some(bytes) = reply(&String::from_utf8_lossy(&request[..len])) {
                let _ = stream.write_all(&bytes);
            }
            held.push(stream);
        }
    });
    (url, requests)
}

fn path_of(request: &str) -> &str {
    request.split(' ').nth(1).unwrap_or_default()
}

fn response(status: u32, body: &[u8]) -> Option<Vec<u8>> {
    Some(
        [
            format!(
                "HTTP/1.1 {status} X\r\nContent-Length: {}\r\n\r\n",
                body.len()
            )
            .as_bytes(),
            body,
        ]
        .concat(),
    )
}

#[test]
fn a_server_that_stalls_costs_one_time_out() {
    let scratch = story("gcc $S -s; gcc $S -O2 -s -o prog2");
    let stalls_midway =
        || mock(|_| Some(b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\nhalf".to_vec()));
    for (url, requests) in [mock(|_| None), stalls_midway()] {
        list_through(&scratch, &url, "process(\"./prog*\").statement(\"*@*:*\")")
            .exits(1)
            .says("no answer in 1 s");
        assert!(requests.load(Ordering::SeqCst) <= 1);
    }
    assert_eq!(scratch.shell("find cache -type f").stdout, "");
}

#[test]
fn a_wrong_download_is_dropped_and_the_next_server_gives_debug_info_and_source() {
    let scratch =
        story("gcc -O2 $S -o other; gcc $S; cp prog whole; strip prog; mkdir gone; mv *.[ch] gone");
    let read = |name: &str| std::fs::read(scratch.path(name)).unwrap();
    let (other, whole, source) = (read("other"), read("whole"), read("gone/options.c"));
    let id = scratch.shell(&format!("{BUILD_ID}; echo -n $id")).stdout;
    let (wrong, _) = mock(move |request| {
        if path_of(request).ends_with("/debuginfo") {
            response(200, &other)
        } else {
            response(404, b"")
        }
    });
    let (right, _) =
        mock(
            move |request| match path_of(request).strip_prefix(&format!("/buildid/{id}/")) {
                Some("debuginfo") => response(200, &whole),
                Some(path) if path.starts_with("source/") && path.ends_with("/options.c") => {
                    response(200, &source)
                }
                _ => response(404, b""),
            },
        );
    let environment = [
        ("DEBUGINFOD_URLS", &*format!("{wrong} {right}/")),
        ("DEBUGINFOD_CACHE_PATH", "cache"),
        ("DEBUGINFOD_TIMEOUT", "100"),
    ];
    assert!(has_source(&scratch, &[], &environment));
}

/// A stripped `prog`, and its debug info in `served/` as a server lays it out. Returns that too.
fn served_story() -> (Scratch, Vec<u8>) {
    let scratch = story(&format!(
        "gcc $S; {BUILD_ID}; mkdir -p served/buildid/$id; cp prog whole; \
         cp prog served/buildid/$id/debuginfo; strip prog"
    ));
    let whole = std::fs::read(scratch.path("whole")).unwrap();
    (scratch, whole)
}

/// Lists every line, with an empty cache and these settings.
fn list_with(scratch: &Scratch, url: &str, settings: &[(&str, &str)]) -> Ran {
    let mut command = scratch.command(STEPDIFF, &["-l", EVERY_LINE]);
    command
        .env("DEBUGINFOD_URLS", url)
        .env("DEBUGINFOD_CACHE_PATH", unique_name("cache"));
    command
        .env("NO_PROXY", "127.0.0.1")
        .env_remove("SSL_CERT_FILE")
        .env_remove("SSL_CERT_DIR");
    run(command.envs(settings.iter().copied()))
}

#[test]
fn a_file_url_is_a_folder() {
    let (scratch, _) = served_story();
    let url = |folder| format!("file://{}", scratch.path(folder).display());
    list_with(&scratch, &url("served"), &[]).success();
    list_with(&scratch, &url("absent"), &[])
        .exits(1)
        .says("absent: not there");
}

#[test]
fn headers_come_from_their_file() {
    let (scratch, whole) = served_story();
    let (url, _) = mock(move |request| {
        let is_allowed = request
            .to_lowercase()
            .contains("\r\nx-pass: open sesame\r\n");
        if is_allowed {
            response(200, &whole)
        } else {
            response(403, b"")
        }
    });
    list_with(&scratch, &url, &[]).exits(1).says("403");
    let settings = [("DEBUGINFOD_HEADERS_FILE", "headers")];
    list_with(&scratch, &url, &settings)
        .exits(1)
        .says("cannot read headers");
    scratch.write("headers", "X-Other: 1\n  \nX-Pass: open sesame\n");
    list_with(&scratch, &url, &settings).success();
}

#[test]
fn a_failure_is_retried_up_to_the_limit() {
    let (scratch, whole) = served_story();
    let asked = AtomicUsize::new(0);
    let (url, requests) = mock(move |_| match asked.fetch_add(1, Ordering::SeqCst) {
        0..3 => response(503, b""),
        _ => response(200, &whole),
    });
    list_with(&scratch, &url, &[("DEBUGINFOD_RETRY_LIMIT", "0")])
        .exits(1)
        .says("503");
    assert_eq!(requests.load(Ordering::SeqCst), 1);
    list_with(&scratch, &url, &[]).success();
    assert_eq!(requests.load(Ordering::SeqCst), 4);
}

#[test]
fn a_limit_of_zero_is_none() {
    let (scratch, whole) = served_story();
    let (url, _) = mock(move |_| {
        std::thread::sleep(Duration::from_millis(100));
        response(200, &whole)
    });
    for name in [
        "DEBUGINFOD_TIMEOUT",
        "DEBUGINFOD_MAXTIME",
        "DEBUGINFOD_MAXSIZE",
    ] {
        list_with(&scratch, &url, &[(name, "0")]).success();
    }
    list_with(&scratch, &url, &[("DEBUGINFOD_MAXSIZE", "100")])
        .exits(1)
        .says("larger than 100 bytes");
    let (silent, _) = mock(|_| None);
    let settings = [("DEBUGINFOD_TIMEOUT", "-1"), ("DEBUGINFOD_MAXTIME", "1")];
    list_with(&scratch, &silent, &settings)
        .exits(1)
        .says("not complete in 1 s");
}

#[test]
fn a_private_authority_is_trusted_once_it_is_in_the_store() {
    require!(installed("openssl"), "openssl is not installed");
    let (scratch, _) = served_story();
    let request = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256";
    scratch.shell(&format!(
        "{request} -subj /CN=authority -keyout ca.key -out ca.pem; \
         {request} -subj /CN=server -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key \
         -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    ));
    let serve = "cd served; exec openssl s_server -accept 127.0.0.1:0 -WWW -http_server_binmode \
                 -cert ../server.pem -key ../server.key";
    let server = Running::start(&mut scratch.command("bash", &["-ec", serve]));
    let address = || {
        let said = server.stdout_so_far();
        Some(said.split_once("ACCEPT ")?.1.split_once('\n')?.0.to_owned())
    };
    wait_until("the server listens", || address().is_some());
    let url = format!("https://{}", address().unwrap());
    list_with(&scratch, &url, &[]).exits(1).says("certificate");
    list_with(&scratch, &url, &[("SSL_CERT_FILE", "ca.pem")]).success();
}

mod oracles {
    use super::*;

    #[test]
    fn debuginfod_gives_debug_info_and_source_and_shares_its_cache() {
        require!(installed("debuginfod"), "debuginfod is not installed");
        require!(
            is_root() && installed("ip"),
            "a private network needs root and iproute2"
        );
        let scratch = story("gcc -O2 $S; mkdir served; cp prog served; strip prog");
        // debuginfod listens on every interface, so it gets a network of its own, with loopback alone.
        let line = "ip link set lo up; touch up; exec debuginfod -d :memory: -p 8002 -c 1 -F served 2> server.log";
        let server = Running::start(&mut scratch.command("unshare", &["-n", "bash", "-ec", line]));
        wait_until("its network is up", || scratch.path("up").exists());
        let url = "http://127.0.0.1:8002";
        let settings = format!("env DEBUGINFOD_URLS={url} DEBUGINFOD_CACHE_PATH=cache");
        let inside = format!("nsenter -n -t {} {settings}", server.pid());
        let listing = format!("sleep 0.1; {inside} '{STEPDIFF}' -l '{EVERY_LINE}'");
        wait_until("the server has scanned its folder", || {
            run(&mut scratch.command("bash", &["-c", &listing])).status == 0
        });
        scratch.shell(&format!(
            "{inside} debuginfod-find source ./prog $PWD/options.c; rm options.c"
        ));
        drop(server);
        let find = format!("{settings} debuginfod-find");
        scratch.shell(&format!("cmp served/prog $({find} debuginfo ./prog)"));
        assert!(has_source(
            &scratch,
            &[],
            &[("DEBUGINFOD_URLS", url), ("DEBUGINFOD_CACHE_PATH", "cache")]
        ));
        refusal(&scratch, "statement(\"*@*:*\")").says("DEBUGINFOD_URLS");
    }
}
