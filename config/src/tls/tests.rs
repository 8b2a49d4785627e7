use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

use evpulse_engine::{Origin, PoolOffer, TlsProfile};
use tempfile::TempDir;

use crate::{Catalog, ConfigErrors, Document, Draft, Kind, Loaded, restore_pool};

const TENANT: &str = "[[tenant]]\nname = 'blue'\nvni = 1\n\
                      source_mac = '02:65:76:00:00:01'\nsource_ips = ['198.18.0.241']\n";
const SECTION: &str = "[tls.internal]\nca_file = '@a.pem'\n";
const POOL: &str = r#"{"name": "web", "tenant": "blue", "backends": ["198.18.0.11:80"],
                       "check": {"type": "https", "tls": "internal"}}"#;

/// A folder with the certificates `a.pem` and `b.pem`, and their keys `a.key` and `b.key`.
struct Files(TempDir);

impl Files {
    fn new() -> Self {
        let files = Self(TempDir::new().unwrap());
        for name in ["a", "b"] {
            files.openssl(&format!(
                "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} \
                 -keyout {name}.key -out {name}.pem"
            ));
        }
        files
    }

    fn openssl(&self, args: &str) {
        let mut command = Command::new("openssl");
        let output = command.args(args.split(' ')).current_dir(&self.0).output();
        let output = output.expect("these tests need the package openssl");
        assert!(output.status.success(), "{args}: {output:?}");
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.0.path().join(name);
        fs::write(&path, content).unwrap();
        path
    }

    /// An `@` in `config` stands for the folder.
    fn load(&self, config: &str) -> Result<Loaded, ConfigErrors> {
        let config = config.replace('@', &format!("{}/", self.0.path().display()));
        crate::load(&self.write("evpulse.toml", config))
    }

    fn profile(&self, keys: &str) -> Arc<TlsProfile> {
        let loaded = self.load(&format!("[tls.internal]\n{keys}"));
        loaded.unwrap_or_else(|it| panic!("{it}")).config.host.tls["internal"].clone()
    }

    fn reload(&self, catalog: &mut Catalog, config: &str) -> Result<(), ConfigErrors> {
        let loaded = self.load(config)?;
        catalog.require_tls_sections_of_imports(&loaded)?;
        let proposal = catalog.propose_file(loaded, catalog.stored().collect())?;
        catalog.commit(proposal);
        Ok(())
    }

    fn catalog(&self, config: &str) -> Catalog {
        let store = Document::label("store".into());
        let mut catalog = Catalog::new(&self.load(config).unwrap(), store);
        self.reload(&mut catalog, config).unwrap();
        catalog
    }
}

fn put(catalog: &mut Catalog, pool: &str) -> Result<(), ConfigErrors> {
    let specs = catalog.read(Some(Kind::Pool), &Document::new("request", pool.into())?)?;
    let proposal = catalog.propose(specs)?;
    catalog.commit(proposal);
    Ok(())
}

#[track_caller]
fn assert_says<T>(outcome: Result<T, ConfigErrors>, phrases: &[&str]) {
    let lines = outcome.err().expect("it was accepted").lines();
    let says_all = phrases.iter().all(|it| lines[0].contains(it));
    assert!(lines.len() == 1 && says_all, "{phrases:?}: {lines:#?}");
}

#[test]
fn pem_is_read_however_it_was_saved() {
    let files = Files::new();
    let clean = files.profile("ca_file = '@a.pem'\ncert_file = '@a.pem'\nkey_file = '@a.key'");
    assert_eq!(clean.authorities, clean.client.as_ref().unwrap().chain);
    let (certificate, key) = (files.read("a.pem"), files.read("a.key"));
    let both = format!("{key}{certificate}");
    let utf16 = format!("\u{feff}{both}");
    for saved in [
        both.replace('\n', "\r\n").into_bytes(),
        both.replace('\n', "\r").into(),
        both.replace('\n', " \n    ").into(),
        format!("\u{feff}{certificate}\u{feff}{key}").into(),
        format!("Bag Attributes\n  name: é\n{certificate}\nsubject=a\n{key}# end").into(),
        format!("{}{}", certificate.trim(), key.trim()).into(),
        utf16.encode_utf16().flat_map(u16::to_le_bytes).collect(),
    ] {
        files.write("both", &saved);
        let profile = files.profile("ca_file = '@both'\ncert_file = '@both'");
        assert_eq!(profile, clean, "{}", String::from_utf8_lossy(&saved));
    }
}

#[test]
fn a_key_in_the_older_formats_is_read() {
    let files = Files::new();
    files.openssl("req -x509 -newkey rsa:2048 -nodes -subj /CN=r -keyout r.key -out r.pem");
    for name in ["a", "r"] {
        files.openssl(&format!("pkey -in {name}.key -traditional -out old.key"));
        let keys = format!("ca_file = '@a.pem'\ncert_file = '@{name}.pem'\nkey_file = '@old.key'");
        assert!(files.profile(&keys).client.is_some());
    }
}

#[test]
fn the_default_authorities_are_those_of_the_system() {
    let files = Files::new();
    let named = files.profile(&format!("ca_file = {:?}", super::system_bundle()));
    assert_eq!(files.profile(""), named);
}

#[test]
fn each_bad_file_is_named_with_its_line_and_cause() {
    let files = Files::new();
    files.openssl("pkey -in a.key -aes128 -passout pass:word -out locked.key");
    files.openssl("pkey -in a.key -aes128 -passout pass:word -traditional -out old-locked.key");
    files.openssl("genpkey -algorithm X25519 -out odd.key");
    files.openssl("x509 -in a.pem -outform der -out a.der");
    let certificate = files.read("a.pem");
    files.write("empty", "\n");
    files.write("short", &certificate[..200]);
    files.write("damaged", certificate.replacen("\nM", "\n!", 1));
    files.write(
        "junk",
        files.read("a.key").replace("PRIVATE KEY", "CERTIFICATE"),
    );
    files.write("huge", vec![b'\n'; (4 << 20) + 1]);
    for (key, file, cause) in [
        ("ca_file", "missing", "No such file"),
        ("ca_file", "", "is not a regular file"),
        ("ca_file", "empty", "is empty"),
        ("ca_file", "huge", "larger than 4 MiB"),
        ("ca_file", "a.der", "is not a PEM file"),
        ("ca_file", "short", "is cut short"),
        ("ca_file", "damaged", "damaged PEM block"),
        ("ca_file", "junk", "not a valid X.509"),
        ("cert_file", "a.key", "holds no certificate"),
        ("key_file", "a.pem", "holds no private key"),
        ("key_file", "b.key", "is not that of the first certificate"),
        ("key_file", "locked.key", "is encrypted"),
        ("key_file", "old-locked.key", "is encrypted"),
        ("key_file", "odd.key", "cannot be used"),
    ] {
        let right = [
            ("ca_file", "a.pem"),
            ("cert_file", "a.pem"),
            ("key_file", "a.key"),
        ];
        let others = right.iter().filter(|it| it.0 != key);
        let others: String = others
            .map(|(key, file)| format!("{key} = '@{file}'\n"))
            .collect();
        let outcome = files.load(&format!("[tls.internal]\n{key} = '@{file}'\n{others}"));
        let place = format!("evpulse.toml:2: tls.internal: {key}: ");
        assert_says(outcome, &[&place, file, cause]);
    }
}

#[test]
fn each_mistake_in_a_section_is_named() {
    let files = Files::new();
    files.write("more.toml", SECTION);
    let many: String = (0..257)
        .map(|it| format!("tls.s{it}.ca_file = '@a.pem'\n"))
        .collect();
    for (config, cause) in [
        ("[tls]\nca_file = '@a.pem'", "the section has no name"),
        ("[tls.true]", "cannot be called \"true\""),
        ("[tls.a]\nca_file = 'a.pem'", "not an absolute path"),
        ("[tls.a]\nkey_file = '@a.key'", "\"cert_file\" is missing"),
        ("[tls.a]\ncert_file = '@a.pem'", "holds no private key"),
        ("[tls.a]\ncafile = '@a.pem'", "did you mean \"ca_file\"?"),
        ("include = 'more.toml'", "more.toml:1: unknown key \"tls\""),
        (&many, "more than 256 sections"),
    ] {
        assert_says(files.load(config), &[cause]);
    }
}

#[test]
fn a_config_with_a_section_reads_back_from_its_json_which_holds_no_key() {
    let files = Files::new();
    let config = format!("{SECTION}cert_file = '@b.pem'\nkey_file = '@b.key'");
    let loaded = files.load(&config).unwrap();
    let (draft, _) = Draft::load(&files.0.path().join("evpulse.toml")).unwrap();
    let json = serde_json::to_value(&draft).unwrap();
    let keys = json["tls"]["internal"].as_object().unwrap().keys();
    assert!(keys.eq(["ca_file", "cert_file", "key_file"]));
    assert_eq!(files.load(&json.to_string()).unwrap().config, loaded.config);
}

#[test]
fn a_renewed_file_changes_the_settings_at_a_reload_of_the_same_text() {
    let files = Files::new();
    let mut catalog = files.catalog(SECTION);
    let before = catalog.host().clone();
    files.reload(&mut catalog, SECTION).unwrap();
    assert!(Arc::ptr_eq(&before, catalog.host()));
    files.write("a.pem", files.read("b.pem"));
    files.reload(&mut catalog, SECTION).unwrap();
    assert_eq!(
        catalog.host().tls["internal"],
        files.profile("ca_file = '@b.pem'")
    );
}

#[test]
fn a_pool_that_names_an_unknown_section_is_refused_with_a_suggestion() {
    let files = Files::new();
    let pool = "[[pool]]\nname = 'a'\ntenant = 'blue'\nbackends = []\n\
                check.type = 'tls'\ncheck.tls = 'intrenal'";
    let phrases = ["no section [tls.intrenal]", "did you mean \"internal\"?"];
    let in_file = files.load(&format!("{SECTION}{TENANT}{pool}"));
    assert_says(in_file, &["evpulse.toml:13:", phrases[0], phrases[1]]);
    let mut catalog = files.catalog(&format!("{SECTION}{TENANT}"));
    assert_says(
        put(&mut catalog, &POOL.replace("internal", "intrenal")),
        &phrases,
    );
}

#[test]
fn a_section_stays_while_a_stored_or_imported_pool_uses_it() {
    let files = Files::new();
    let in_fleet = format!("fleet.etcd = 'http://unused:1'\n{TENANT}");
    let [mut stored, mut imported] = [0; 2].map(|_| files.catalog(&format!("{in_fleet}{SECTION}")));
    put(&mut stored, POOL).unwrap();
    let pool = restore_pool(POOL, "fleet").unwrap().object;
    imported.import(vec![(Origin::Fleet, PoolOffer::Put(pool.into()))]);
    for catalog in [&mut stored, &mut imported] {
        let outcome = files.reload(catalog, &in_fleet);
        assert_says(outcome, &["pool \"web\"", "no section [tls.internal]"]);
        assert!(catalog.pool("web").is_some());
    }
    // A host that leaves the fleet loses the pool anyway.
    files.reload(&mut imported, TENANT).unwrap();
}
